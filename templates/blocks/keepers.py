"""Keepers: which point is a row's best, and when the row is finished."""

import math

import torch

from advgen.templates.blocks.problem import Problem
from advgen.templates.blocks.rows import Rows, choose


def keep_strongest(problem: Problem, rows: Rows, outcome: Rows, *, early_exit: bool = True) -> None:
    """Keep the latest point that meets the goal best; a row that meets all of it is finished."""
    rows.best = choose(outcome.met >= rows.met, outcome.delta, rows.best)
    rows.met = torch.maximum(rows.met, outcome.met)
    rows.done = (rows.met >= 1) & early_exit


def keep_last(problem: Problem, rows: Rows, outcome: Rows) -> None:
    """Keep the latest point: one success says little about other images, views or models."""
    rows.best, rows.met = outcome.delta, outcome.met


def keep_lowest(problem: Problem, rows: Rows, outcome: Rows) -> None:
    """Keep the point of the lowest loss, and never finish early."""
    lowest = getattr(rows, "lowest", torch.full_like(rows.met, math.inf))
    better = outcome.loss <= lowest
    rows.lowest = choose(better, outcome.loss, lowest)
    rows.best = choose(better, outcome.delta, rows.best)
    rows.met = choose(better, outcome.met, rows.met)


def keep_smallest(problem: Problem, rows: Rows, outcome: Rows) -> None:
    """Keep the smallest point within eps that meets the goal. With a bound, any such will do."""
    smallest = getattr(rows, "smallest", torch.full_like(rows.met, math.inf))
    size = problem.distance.size(outcome.delta, rows)
    better = (outcome.met > 0) & (size < smallest) & (size <= problem.eps * (1 + 1e-6))
    rows.smallest = choose(better, size, smallest)
    rows.best = choose(better, outcome.delta, rows.best)
    rows.met = choose(better, outcome.met, rows.met)
    rows.done = rows.smallest == 0 if math.isinf(problem.eps) else rows.met > 0
