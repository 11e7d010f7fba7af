"""Descent in a ball that shrinks while the goal is met and grows while it is not: DDN and FMN."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from advgen.templates.blocks.distances import total, unit
from advgen.templates.blocks.keepers import keep_smallest
from advgen.templates.blocks.losses import margin, own_and_rivals
from advgen.templates.blocks.planes import per_row
from advgen.templates.blocks.problem import Estimator, Problem
from advgen.templates.blocks.rows import Rows, choose


def leaky_margin(scores: Tensor, rows: Rows) -> Tensor:
    """The margin, but pixels and images that already meet the goal count for little."""
    return functional.leaky_relu(margin(scores, rows), 0.02)


def label_met_clearly(scores: Tensor, rows: Rows) -> Tensor:
    """One where the goal is met by more than rounding could undo, even at scores near zero."""
    own, rivals = own_and_rivals(scores, rows)
    rounding = 1e-5 * own.abs().maximum(scores.abs().sort(1).values[:, scores.shape[1] // 2])
    return (rows.sign * (own - rivals.amax(1)) < -rounding).float().flatten()


def keep_smallest_or_closest(problem: Problem, rows: Rows, outcome: Rows) -> None:
    """Until the goal is met within a bound, keep the point there that meets most of it."""
    keep_smallest(problem, rows, outcome)
    if math.isfinite(problem.eps):
        inside = problem.distance.size(outcome.delta, rows) <= problem.eps * (1 + 1e-6)
        closer = inside & (rows.met <= 0) & (outcome.met >= rows.met)
        rows.best = choose(closer, outcome.delta, rows.best)
        rows.met = choose(closer, outcome.met, rows.met)


def cosine_fade(progress: float, last: float) -> float:
    """From one down to `last`."""
    return last + (1 - last) * math.cos(progress * math.pi / 2) ** 2


def widest_radius(problem: Problem, rows: Rows) -> Tensor:
    """That of the smallest ball around the box."""
    return per_row(problem.distance.size(torch.maximum(rows.high, -rows.low), rows))


def plane_distance(problem: Problem, rows: Rows, outcome: Rows) -> Tensor:
    """Roughly how far the loss is from zero, if it were linear."""
    ball = Rows(**vars(rows) | {"radius": torch.ones_like(rows.radius)})
    direction = problem.distance.steepest(outcome.gradient, outcome.delta, ball)
    return (per_row(outcome.loss) / total(outcome.gradient * direction)).abs().nan_to_num(0, 0)


def decoupled_norm(
    problem: Problem,
    rows: Rows,
    *,
    estimator: Estimator,
    steps: int = 1000,
    rate: float = 1.0,
    resize: float = 0.05,
) -> Iterator[None]:
    """DDN: step along the gradient, then onto a sphere whose radius follows success."""
    rows.delta, rows.radius = torch.zeros_like(rows.low), rows.radius.clamp(max=1)
    for progress in problem.model.schedule(steps):
        outcome = problem.evaluate(rows, rows.delta, estimator)
        factor = 1 + resize * cosine_fade(progress, 0.02) * (1 - 2 * per_row(outcome.met > 0))
        rows.radius = (factor * rows.radius).minimum(widest_radius(problem, rows))
        rows.radius = rows.radius.clamp(max=problem.eps)
        alive = outcome.gradient.flatten(1).any(1)
        slope = choose(alive, outcome.gradient, torch.randn_like(rows.low))
        moved = rows.delta - rate * cosine_fade(progress, 0.01) * unit(slope)
        rows.delta = (rows.radius * unit(moved)).clamp_(rows.low, rows.high)
        yield
    problem.evaluate(rows, rows.delta)


def adaptive_norm(
    problem: Problem,
    rows: Rows,
    *,
    estimator: Estimator,
    steps: int = 1000,
    step: float = 1.0,
    resize: float = 0.05,
) -> Iterator[None]:
    """FMN: projected descent in a ball that first grows to the boundary, then follows success."""
    rows.delta, rows.radius = torch.zeros_like(rows.low), torch.zeros_like(rows.radius)
    for progress in problem.model.schedule(steps):
        outcome = problem.evaluate(rows, rows.delta, estimator)
        change = resize * cosine_fade(progress, 0.02)
        size = per_row(problem.distance.size(rows.delta, rows))
        # At most doubling, since a flat spot would put the boundary beyond the box.
        reach = plane_distance(problem, rows, outcome).minimum(size.where(size > 0, math.inf))
        grown = rows.radius * (1 + change)
        grown = choose(rows.met > 0, grown, grown.maximum(size + reach))
        radius = choose(outcome.met > 0, size.minimum(per_row(rows.smallest)) * (1 - change), grown)
        rows.radius = radius.minimum(widest_radius(problem, rows)).clamp(1e-6, problem.eps)
        direction = rows.radius * problem.distance.steepest(outcome.gradient, rows.delta, rows)
        moved = rows.delta + step * cosine_fade(progress, 0.002) * direction
        rows.delta = problem.distance.project(moved, rows)
        yield
    problem.evaluate(rows, rows.delta)
