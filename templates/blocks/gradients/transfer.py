"""Chainable estimators whose gradients depend less on the quirks of one surrogate."""

import copy
import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from advgen.templates.blocks.core.resampling import (
    affine_coordinates,
    interpolate_on_black,
    pixel_coordinates,
    with_moved_labels,
)
from advgen.templates.blocks.core.tensors import clip
from advgen.templates.blocks.gradients.averaging import Momentum
from advgen.templates.blocks.problem import Estimator, Problem
from advgen.templates.blocks.rows import Column, Outcome, Rows

View = Callable[[Rows, Tensor], tuple[Rows, Tensor]]


def with_view(problem: Problem, view: View) -> Problem:
    viewed = copy.copy(problem)
    viewed.objective = lambda inner, rows, images: problem.objective(inner, *view(rows, images))
    return viewed


def unconfirmed(outcome: Outcome, delta: Tensor) -> Outcome:
    """What was measured on another view or point is no evidence that `delta` meets the goal."""
    outcome.met, outcome.delta = torch.full_like(outcome.met, -math.inf), delta
    return outcome


def diverse_inputs(
    problem: Problem,
    rows: Rows,
    delta: Tensor,
    *,
    estimator: Estimator,
    shrink_by: float = 0.2,
    diversity: float = 0.8,
) -> Outcome:
    """The gradient of a randomly shrunken and padded image. Label maps follow it."""

    def view(rows: Rows, images: Tensor) -> tuple[Rows, Tensor]:
        luck, amount, place = images.new_empty(len(images), 4, 1, 1).uniform_().split([1, 1, 2], 1)
        lost = shrink_by * amount * (luck < diversity)
        offset = lost * (place - 0.5) * pixel_coordinates(images)[:, :, -1:, -1:]
        places = affine_coordinates(images, torch.zeros_like(lost), offset, 1 - lost)
        return with_moved_labels(rows, places), clip(interpolate_on_black(images, places))

    return unconfirmed(estimator(with_view(problem, view), rows, delta), delta)


def scale_copies(
    problem: Problem, rows: Rows, delta: Tensor, *, estimator: Estimator, copies: int = 5
) -> Outcome:
    """The mean gradient over the image and copies of a half, a quarter, ... of its brightness."""

    def dimmed(halvings: int) -> Problem:
        return with_view(problem, lambda rows, images: (rows, images / 2**halvings))

    outcome = estimator(problem, rows, delta)
    dim = sum(estimator(dimmed(each), rows, delta).gradient for each in range(1, copies))
    outcome.gradient = (outcome.gradient + dim) / copies
    return outcome


def smoothed(
    problem: Problem, rows: Rows, delta: Tensor, *, estimator: Estimator, kernel_sigma: float = 1.0
) -> Outcome:
    """A Gaussian blur of the gradient, which stands for its mean over small translations."""
    outcome, reach = estimator(problem, rows, delta), math.ceil(3 * kernel_sigma)
    span = torch.arange(-reach, reach + 1, device=delta.device)
    kernel = (-0.5 * (span / kernel_sigma) ** 2).softmax(0).expand(delta.shape[1], 1, 1, -1)
    for taps in kernel, kernel.mT:
        outcome.gradient = functional.conv2d(
            outcome.gradient, taps, padding="same", groups=delta.shape[1]
        )
    return outcome


def typical_change(problem: Problem, rows: Rows, delta: Tensor, gradient: Tensor) -> Tensor:
    """How far a step of one radius moves a value on average: eps under Linf, else less."""
    direction = problem.distance.steepest(gradient, delta, rows.ball)
    return rows.radius * direction.abs().mean((1, 2, 3), keepdim=True)


class LookAhead(Momentum):
    """Nesterov's gradient: taken where momentum with this decay is about to lead."""

    def __init__(self, *, estimator: Estimator, step: float = 0.25, decay: float = 1.0) -> None:
        self.estimator, self.step, self.decay = estimator, step, decay

    def __call__(self, problem: Problem, rows: Rows, delta: Tensor) -> Outcome:
        if self in rows.states:
            velocity = rows.states[self].values
            length = self.step * self.decay * typical_change(problem, rows, delta, velocity)
            ahead = (delta - length * velocity).clamp(rows.low, rows.high)
            outcome = unconfirmed(self.estimator(problem, rows, ahead), delta)
        else:
            outcome = self.estimator(problem, rows, delta)
        self.velocity_after(rows, outcome.gradient)
        return outcome


class VarianceTuned:
    """Adds by how much the mean gradient nearby differed from the gradient, one step ago."""

    def __init__(self, *, estimator: Estimator, draws: int = 5, vicinity: float = 1.5) -> None:
        self.estimator, self.draws, self.vicinity = estimator, draws, vicinity

    def __call__(self, problem: Problem, rows: Rows, delta: Tensor) -> Outcome:
        variance = rows.state_of(self, lambda: Column(values=torch.zeros_like(delta)))
        outcome = self.estimator(problem, rows, delta)
        own, nearby = outcome.gradient, torch.zeros_like(delta)
        reach = self.vicinity * typical_change(problem, rows, delta, own)
        for _ in range(self.draws):
            neighbour = delta + reach * torch.empty_like(delta).uniform_(-1, 1)
            neighbour = neighbour.clamp(rows.low, rows.high)
            nearby += self.estimator(problem, rows, neighbour).gradient / self.draws
        outcome.gradient, variance.values = own + variance.values, nearby - own
        return outcome
