"""Adam, on the perturbation itself or on a point beyond the ball."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from advgen.templates.blocks.core.tensors import unit
from advgen.templates.blocks.problem import Estimator, Problem, Start
from advgen.templates.blocks.rows import Rows, Table, per_row, record


@record
class Moments(Table):
    """Adam's running means of the gradient and of its square."""

    mean: Tensor
    variance: Tensor
    beta1: float = 0.9
    beta2: float = 0.999
    count: int = 0

    def update(self, gradient: Tensor, floor: float = 1e-12) -> tuple[Tensor, float]:
        """The step is the mean divided by both results: a deviation, and the mean's bias."""
        self.count += 1
        self.mean.lerp_(gradient, 1 - self.beta1)
        self.variance.lerp_(gradient.square(), 1 - self.beta2)
        deviation = (self.variance / (1 - self.beta2**self.count)).sqrt_().add_(floor)
        return deviation, 1 - self.beta1**self.count


def zero_moments(rows: Rows, beta1: float = 0.9, beta2: float = 0.999) -> Moments:
    mean, variance = torch.zeros_like(rows.low), torch.zeros_like(rows.low)
    return rows.track(Moments(mean=mean, variance=variance, beta1=beta1, beta2=beta2))


def adam(
    problem: Problem,
    rows: Rows,
    *,
    start: Start,
    estimator: Estimator,
    steps: int = 100,
    rate: float = 0.01,
    anneal: float = 0.0,
) -> Iterator[None]:
    """Projected Adam. Its steps do not depend on a radius, so it suits penalties."""
    rows.delta, moments = start(problem, rows), zero_moments(rows)
    for progress in problem.model.schedule(steps):
        deviation, bias = moments.update(problem.evaluate(rows, rows.delta, estimator).gradient)
        length = rate * (1 - anneal * math.sin(progress * math.pi / 2) ** 2) / bias
        moved = rows.delta.addcdiv(moments.mean, deviation, value=-length)
        rows.delta = problem.distance.project(moved, rows.ball)
        yield
    problem.evaluate(rows, rows.delta)


@record
class Latent(Table):
    point: Tensor
    reach: Tensor  # how far each value can go if all go equally far


def latent_adam(
    problem: Problem,
    rows: Rows,
    *,
    start: Start,
    estimator: Estimator,
    steps: int = 1000,
    step: float = 0.5,
    overshoot: float = 2.0,
    inertia: float = 0.9,
) -> Iterator[None]:
    """Adam on a point that may lie beyond the ball, whose projection is the perturbation.

    A value that many gradients have pushed to the rim stays there when a single one disagrees.
    """
    project, moments = problem.distance.project, zero_moments(rows, inertia, 0.99)
    reach = rows.radius / per_row(problem.distance.size(torch.ones_like(rows.low), rows.ball))
    latent = rows.track(Latent(point=start(problem, rows), reach=reach))
    for progress in problem.model.schedule(steps):
        rows.delta = project(latent.point, rows.ball)
        gradient = unit(problem.evaluate(rows, rows.delta, estimator).gradient)
        deviation, bias = moments.update(gradient)
        length = step * math.cos(progress * math.pi / 2) ** 2 / bias
        moved = latent.point - length * latent.reach * moments.mean / deviation
        latent.point = overshoot * project(moved / overshoot, rows.ball)
        yield
    problem.evaluate(rows, project(latent.point, rows.ball))
