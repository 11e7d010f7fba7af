"""First-order optimisers.

An optimiser is a generator that yields after each step. Finished rows vanish at a yield, so all
per-row state that outlives a step is a column of `rows`.
"""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from advgen.templates.blocks.problem import Estimator, Problem
from advgen.templates.blocks.rows import Rows, choose


def clean_start(problem: Problem, rows: Rows) -> Tensor:
    return torch.zeros_like(rows.low)


def random_start(problem: Problem, rows: Rows) -> Tensor:
    direction = problem.distance.steepest(torch.randn_like(rows.low), rows.best, rows)
    return problem.distance.project(rows.radius * torch.rand_like(rows.low) * direction, rows)


def descend(
    problem: Problem,
    rows: Rows,
    *,
    start: Callable[[Problem, Rows], Tensor],
    estimator: Estimator,
    steps: int = 40,
    step: float = 0.25,
    anneal: float = 0.0,
) -> Iterator[None]:
    """Projected steepest descent, in steps of `step` radii that lose the share `anneal`."""
    rows.delta = start(problem, rows)
    for progress in problem.model.schedule(steps):
        gradient = problem.evaluate(rows, rows.delta, estimator).gradient
        length = rows.radius * step * (1 - anneal * math.sin(progress * math.pi / 2) ** 2)
        direction = problem.distance.steepest(gradient, rows.delta, rows)
        rows.delta = problem.distance.project(rows.delta.addcmul(length, direction), rows)
        yield
    problem.evaluate(rows, rows.delta)


def adam(
    problem: Problem,
    rows: Rows,
    *,
    start: Callable[[Problem, Rows], Tensor],
    estimator: Estimator,
    steps: int = 100,
    rate: float = 0.01,
    anneal: float = 0.0,
) -> Iterator[None]:
    """Projected Adam. Its steps do not depend on a radius, so it suits penalties."""
    rows.delta = start(problem, rows)
    rows.mean, rows.variance = torch.zeros_like(rows.delta), torch.zeros_like(rows.delta)
    for count, progress in enumerate(problem.model.schedule(steps), 1):
        gradient = problem.evaluate(rows, rows.delta, estimator).gradient
        rows.mean.lerp_(gradient, 0.1)
        rows.variance.lerp_(gradient.square(), 0.001)
        spread = (rows.variance / (1 - 0.999**count)).sqrt_().add_(1e-12)
        length = rate * (1 - anneal * math.sin(progress * math.pi / 2) ** 2) / (1 - 0.9**count)
        moved = rows.delta.addcdiv(rows.mean, spread, value=-length)
        rows.delta = problem.distance.project(moved, rows)
        yield
    problem.evaluate(rows, rows.delta)


def auto_descend(
    problem: Problem,
    rows: Rows,
    *,
    start: Callable[[Problem, Rows], Tensor],
    estimator: Estimator,
    steps: int = 100,
) -> Iterator[None]:
    """Auto-PGD: where the loss stalls at a checkpoint, halve the step and return to the best."""
    project = problem.distance.project
    rows.delta = rows.previous = rows.peak = start(problem, rows)
    rows.peak_gradient = torch.zeros_like(rows.delta)
    rows.loss = rows.peak_loss = rows.checked_loss = torch.full_like(rows.met, math.inf)
    rows.gains, rows.halved = torch.zeros_like(rows.met), rows.met.isnan()
    rows.length = 2 * rows.radius
    checkpoint, period, since = 0.22, 0.22, 0
    for progress in problem.model.schedule(steps):
        outcome = problem.evaluate(rows, rows.delta, estimator)
        gradient, better = outcome.gradient, outcome.loss < rows.peak_loss
        rows.gains, rows.loss = rows.gains + (outcome.loss < rows.loss), outcome.loss
        rows.peak = choose(better, rows.delta, rows.peak)
        rows.peak_gradient = choose(better, gradient, rows.peak_gradient)
        rows.peak_loss = choose(better, outcome.loss, rows.peak_loss)
        since += 1
        if progress >= checkpoint:
            stuck = ~rows.halved & (rows.peak_loss >= rows.checked_loss)
            rows.halved = stuck | (rows.gains <= 0.75 * since)
            rows.length = choose(rows.halved, rows.length / 2, rows.length)
            rows.delta = choose(rows.halved, rows.peak, rows.delta)
            gradient = choose(rows.halved, rows.peak_gradient, gradient)
            rows.checked_loss, rows.gains = rows.peak_loss, torch.zeros_like(rows.gains)
            period, since = max(period - 0.03, 0.06), 0
            checkpoint += period
        direction = problem.distance.steepest(gradient, rows.delta, rows)
        ahead = project(rows.delta.addcmul(rows.length, direction), rows)
        if progress:
            ahead = project(ahead.lerp(2 * rows.delta - rows.previous, 0.25), rows)
        rows.previous, rows.delta = rows.delta, ahead
        yield
    problem.evaluate(rows, rows.delta)
