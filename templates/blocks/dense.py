"""Optimisers for many goals at once: the pixels of a label map, or the images of a data set."""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from advgen.templates.blocks.combinators import afresh
from advgen.templates.blocks.distances import total, unit
from advgen.templates.blocks.estimators import backprop, differentiate
from advgen.templates.blocks.losses import rival_margin
from advgen.templates.blocks.pixel_losses import is_unmet
from advgen.templates.blocks.problem import Estimator, Optimizer, Problem
from advgen.templates.blocks.rows import Rows


def balanced_backprop(problem: Problem, rows: Rows, delta: Tensor) -> Rows:
    """Each image's gradient has length one, so that no image outvotes the others."""

    def normalised(rows: Rows) -> Rows:
        outcome = differentiate(problem, rows)
        outcome.gradient = unit(outcome.gradient)
        return outcome

    return problem.measure(rows, delta, normalised)


def latent_adam(
    problem: Problem,
    rows: Rows,
    *,
    start: Callable[[Problem, Rows], Tensor],
    estimator: Estimator,
    steps: int = 1000,
    step: float = 0.5,
    overshoot: float = 2.0,
    inertia: float = 0.9,
) -> Iterator[None]:
    """Adam on a point that may lie beyond the ball, whose projection is the perturbation.

    A value that many gradients have pushed to the rim stays there when a single one disagrees.
    """
    project = problem.distance.project
    rows.latent = start(problem, rows)
    rows.mean, rows.variance = torch.zeros_like(rows.latent), torch.zeros_like(rows.latent)
    # How far each value can go if all go equally far.
    rows.reach = rows.radius / problem.distance.size(torch.ones_like(rows.low), rows).view(
        -1, 1, 1, 1
    )
    for count, progress in enumerate(problem.model.schedule(steps), 1):
        rows.delta = project(rows.latent, rows)
        gradient = unit(problem.evaluate(rows, rows.delta, estimator).gradient)
        rows.mean.lerp_(gradient, 1 - inertia)
        rows.variance.lerp_(gradient.square_(), 0.01)
        spread = (rows.variance / (1 - 0.99**count)).sqrt_().add_(1e-12)
        length = step * math.cos(progress * math.pi / 2) ** 2 / (1 - inertia**count)
        moved = rows.latent - length * rows.reach * rows.mean / spread
        rows.latent = overshoot * project(moved / overshoot, rows)
        yield
    problem.evaluate(rows, project(rows.latent, rows))


def dense_descent(
    problem: Problem, rows: Rows, *, estimator: Estimator, steps: int = 200, rate: float = 0.5 / 255
) -> Iterator[None]:
    """DAG: along the gradient itself, scaled so that its largest value moves by `rate`."""
    rows.delta = torch.zeros_like(rows.low)
    for _ in problem.model.schedule(steps):
        gradient = problem.evaluate(rows, rows.delta, estimator).gradient
        largest = gradient.abs().amax((1, 2, 3), keepdim=True).clamp(min=1e-37)
        rows.delta = problem.distance.project(rows.delta - rate * (gradient / largest), rows)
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
        rows.delta = problem.distance.project(rows.delta - step, rows)
        yield
    problem.evaluate(rows, rows.delta)


def timed(problem: Problem, rows: Rows, *, optimizer: Optimizer) -> Iterator[None]:
    """Tells the loss, in `rows.progress`, how far the optimiser's schedule has come."""

    def announcing(steps: int) -> Iterator[float]:
        for progress in problem.model.schedule(steps):
            rows.progress = torch.full_like(rows.met, progress)
            yield progress

    model = copy.copy(problem.model)  # it shares the counters
    vars(model)["schedule"] = announcing
    rows.progress = torch.zeros_like(rows.met)
    return optimizer(replace(problem, model=model), rows)


def warm_start(problem: Problem, rows: Rows) -> Tensor:
    """Where the last optimiser stopped; a random corner if there was none."""
    corner = rows.radius * problem.distance.steepest(torch.randn_like(rows.low), rows.best, rows)
    return problem.distance.project(getattr(rows, "delta", corner), rows)


def shrinking_ball(problem: Problem, rows: Rows, *, optimizer: Optimizer) -> Iterator[None]:
    """SEA's radius reduction: runs at 2 and 1.5 times the radius lead to the one that counts."""
    vars(rows).pop("delta", None)
    rows.full_radius = rows.radius
    for factor in 2.0, 1.5:
        rows.radius = factor * rows.full_radius
        yield from afresh(replace(problem, keeper=lambda *_: None), rows, optimizer)
    rows.radius = rows.full_radius
    yield from afresh(problem, rows, optimizer)


def rival_sweep(problem: Problem, rows: Rows, *, rivals: int = 20) -> Iterator[None]:
    """Sends the pixels that still miss the goal towards each rival class in turn, at full size.

    This is exact where pixels do not affect each other. Where they do, it stops after one step.
    """

    def unmet_only(scores: Tensor, rows: Rows) -> Tensor:
        rows.rival = (rows.labels + rows.offset.view(-1, 1, 1)) % scores.shape[1]
        classes.append(scores.shape[1])
        return rival_margin(scores, rows) * (is_unmet(scores, rows) & (rows.sign > 0))

    classes: list[int] = []
    sweeping = replace(problem, loss=unmet_only)
    rows.delta = rows.best
    for offset, _ in enumerate(problem.model.schedule(rivals + 1), 1):
        rows.offset = torch.full_like(rows.index, offset)
        outcome = sweeping.evaluate(rows, rows.delta, backprop)
        if offset >= classes[0] or (outcome.met < rows.met).all():
            return
        direction = problem.distance.steepest(outcome.gradient, rows.delta, rows)
        rows.delta = problem.distance.project(rows.delta + 2 * rows.radius * direction, rows)
        yield
