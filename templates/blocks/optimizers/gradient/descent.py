"""Projected descent, with steps of a fixed, an adaptive or a linearly extrapolated length."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from advgen.templates.blocks.core.tensors import TINY, total
from advgen.templates.blocks.problem import Estimator, Problem, Start
from advgen.templates.blocks.rows import Rows, Table, choose, record


def descend(
    problem: Problem, rows: Rows, *, start: Start, estimator: Estimator,
    steps: int = 40, step: float = 0.25, anneal: float = 0.0,
) -> Iterator[None]:  # fmt: skip
    """Projected steepest descent, in steps of `step` radii that lose the share `anneal`."""
    rows.delta = start(problem, rows)
    for progress in problem.model.schedule(steps):
        outcome = problem.evaluate(rows, rows.delta, estimator)
        length = rows.radius * step * (1 - anneal * math.sin(progress * math.pi / 2) ** 2)
        direction = problem.distance.steepest(outcome.gradient, rows.delta, rows.ball)
        rows.delta = problem.distance.project(rows.delta.addcmul(length, direction), rows.ball)
        yield  # here the images that are finished leave `rows`
    problem.evaluate(rows, rows.delta)


@record
class AutoStep(Table):
    length: Tensor
    previous: Tensor  # the point one step ago
    best: Tensor  # the point of the lowest loss
    best_gradient: Tensor
    best_loss: Tensor
    checked_loss: Tensor  # the lowest loss at the last checkpoint
    gains: Tensor  # the steps since then that lowered the loss
    halved: Tensor  # whether the length was halved there


def auto_descend(
    problem: Problem, rows: Rows, *, start: Start, estimator: Estimator, steps: int = 100
) -> Iterator[None]:
    """Auto-PGD: where the loss stalls at a checkpoint, halve the step and return to the best."""
    project = problem.distance.project
    rows.delta, rows.loss = start(problem, rows), torch.full_like(rows.met, math.inf)
    state = AutoStep(
        length=2 * rows.radius,
        previous=rows.delta,
        best=rows.delta,
        best_gradient=torch.zeros_like(rows.delta),
        best_loss=rows.loss,
        checked_loss=rows.loss,
        gains=torch.zeros_like(rows.met),
        halved=torch.zeros_like(rows.done),
    )
    rows.track(state)
    checkpoint, period, since = 0.22, 0.22, 0  # the paper's schedule
    for progress in problem.model.schedule(steps):
        outcome = problem.evaluate(rows, rows.delta, estimator)
        gradient, better = outcome.gradient, outcome.loss < state.best_loss
        state.gains, rows.loss = state.gains + (outcome.loss < rows.loss), outcome.loss
        state.best = choose(better, rows.delta, state.best)
        state.best_gradient = choose(better, gradient, state.best_gradient)
        state.best_loss = choose(better, outcome.loss, state.best_loss)
        since += 1
        if progress >= checkpoint:
            stuck = ~state.halved & (state.best_loss >= state.checked_loss)
            state.halved = stuck | (state.gains <= 0.75 * since)
            state.length = choose(state.halved, state.length / 2, state.length)
            rows.delta = choose(state.halved, state.best, rows.delta)
            gradient = choose(state.halved, state.best_gradient, gradient)
            state.checked_loss, state.gains = state.best_loss, torch.zeros_like(state.gains)
            period, since = max(period - 0.03, 0.06), 0
            checkpoint += period
        direction = problem.distance.steepest(gradient, rows.delta, rows.ball)
        ahead = project(rows.delta.addcmul(state.length, direction), rows.ball)
        if progress:
            ahead = project(ahead.lerp(2 * rows.delta - state.previous, 0.25), rows.ball)
        state.previous, rows.delta = rows.delta, ahead
        yield
    problem.evaluate(rows, rows.delta)


def max_normalised_descent(
    problem: Problem, rows: Rows, *, estimator: Estimator, steps: int = 200, rate: float = 0.5 / 255
) -> Iterator[None]:
    """DAG: along the gradient itself, scaled so that its largest value moves by `rate`."""
    rows.delta = torch.zeros_like(rows.low)
    for _ in problem.model.schedule(steps):
        gradient = problem.evaluate(rows, rows.delta, estimator).gradient
        largest = gradient.abs().amax((1, 2, 3), keepdim=True).clamp(min=TINY)
        rows.delta = problem.distance.project(rows.delta - rate * (gradient / largest), rows.ball)
        yield
    problem.evaluate(rows, rows.delta)


def accumulate(
    problem: Problem, rows: Rows, *, estimator: Estimator, steps: int = 4000
) -> Iterator[None]:
    """UAP: add the shortest step that would bring the loss to zero if the model were linear."""
    rows.delta = torch.zeros_like(rows.low)
    for _ in problem.model.schedule(steps):
        outcome = problem.evaluate(rows, rows.delta, estimator)
        slope = total(outcome.gradient.square()).clamp(min=1e-30)
        step = 1.02 * outcome.loss.view(-1, 1, 1, 1) * outcome.gradient / slope
        rows.delta = problem.distance.project(rows.delta - step, rows.ball)
        yield
    problem.evaluate(rows, rows.delta)
