"""Descent in a ball that shrinks while the goal is met and grows while it is not: DDN and FMN."""

import math
from collections.abc import Iterator

import torch

from advgen.templates.blocks.constraints.norms import widest_radius
from advgen.templates.blocks.core.tensors import cosine_fade, unit
from advgen.templates.blocks.optimizers.minimum_norm.hyperplanes import hyperplane_distance
from advgen.templates.blocks.problem import Estimator, Problem
from advgen.templates.blocks.rows import Rows, choose, per_row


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
    rows.delta = torch.zeros_like(rows.low)
    ball = rows.track(rows.ball.resized(rows.radius.clamp(max=1)))
    for progress in problem.model.schedule(steps):
        outcome = problem.evaluate(rows, rows.delta, estimator)
        factor = 1 + resize * cosine_fade(progress, 0.02) * (1 - 2 * per_row(outcome.met > 0))
        ball.radius = (factor * ball.radius).minimum(widest_radius(problem, rows))
        ball.radius = ball.radius.clamp(max=problem.eps)
        alive = outcome.gradient.flatten(1).any(1)
        slope = choose(alive, outcome.gradient, torch.randn_like(rows.low))
        moved = rows.delta - rate * cosine_fade(progress, 0.01) * unit(slope)
        rows.delta = (ball.radius * unit(moved)).clamp_(rows.low, rows.high)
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
    rows.delta = torch.zeros_like(rows.low)
    ball = rows.track(rows.ball.resized(torch.zeros_like(rows.radius)))
    for progress in problem.model.schedule(steps):
        outcome = problem.evaluate(rows, rows.delta, estimator)
        change = resize * cosine_fade(progress, 0.02)
        size = per_row(problem.distance.size(rows.delta, ball))
        # At most doubling, since a flat spot would put the boundary beyond the box.
        reach = hyperplane_distance(problem, rows, outcome).minimum(size.where(size > 0, math.inf))
        grown = ball.radius * (1 + change)
        grown = choose(rows.met > 0, grown, grown.maximum(size + reach))
        radius = choose(outcome.met > 0, size.minimum(per_row(rows.smallest)) * (1 - change), grown)
        ball.radius = radius.minimum(widest_radius(problem, rows)).clamp(1e-6, problem.eps)
        direction = ball.radius * problem.distance.steepest(outcome.gradient, rows.delta, ball)
        moved = rows.delta + step * cosine_fade(progress, 0.002) * direction
        rows.delta = problem.distance.project(moved, ball)
        yield
    problem.evaluate(rows, rows.delta)
