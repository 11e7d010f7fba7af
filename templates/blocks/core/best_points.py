"""The blocks of the role `keeper`: which point is a row's best, and when the row is finished."""

import math

import torch

from advgen.templates.blocks.problem import Problem
from advgen.templates.blocks.rows import Outcome, Rows, choose

BOUND_TOLERANCE = 1 + 1e-6  # for the rounding of a size


def keep_strongest(
    problem: Problem, rows: Rows, outcome: Outcome, *, early_exit: bool = True
) -> None:
    """Keep the latest point that meets the goal best; a row that meets all of it is finished."""
    rows.best = choose(outcome.met >= rows.met, outcome.delta, rows.best)
    rows.met = torch.maximum(rows.met, outcome.met)
    rows.done = (rows.met >= 1) & early_exit


def keep_last(problem: Problem, rows: Rows, outcome: Outcome) -> None:
    """Keep the latest point: one success says little about other images, views or models."""
    rows.best, rows.met = outcome.delta, outcome.met


def keep_lowest(problem: Problem, rows: Rows, outcome: Outcome) -> None:
    """Keep the point of the lowest loss, and never finish early."""
    better = outcome.loss <= rows.lowest
    rows.lowest = choose(better, outcome.loss, rows.lowest)
    rows.best = choose(better, outcome.delta, rows.best)
    rows.met = choose(better, outcome.met, rows.met)


def keep_smallest(problem: Problem, rows: Rows, outcome: Outcome) -> None:
    """Keep the smallest point within eps that meets the goal. With a bound, any such will do."""
    size = problem.distance.size(outcome.delta, rows.ball)
    better = (outcome.met > 0) & (size < rows.smallest) & (size <= problem.eps * BOUND_TOLERANCE)
    rows.smallest = choose(better, size, rows.smallest)
    rows.best = choose(better, outcome.delta, rows.best)
    rows.met = choose(better, outcome.met, rows.met)
    rows.done = rows.smallest == 0 if math.isinf(problem.eps) else rows.met > 0


def keep_smallest_or_closest(problem: Problem, rows: Rows, outcome: Outcome) -> None:
    """Until the goal is met within a bound, keep the point there that meets most of it."""
    keep_smallest(problem, rows, outcome)
    if math.isfinite(problem.eps):
        inside = problem.distance.size(outcome.delta, rows.ball) <= problem.eps * BOUND_TOLERANCE
        closer = inside & (rows.met <= 0) & (outcome.met >= rows.met)
        rows.best = choose(closer, outcome.delta, rows.best)
        rows.met = choose(closer, outcome.met, rows.met)
