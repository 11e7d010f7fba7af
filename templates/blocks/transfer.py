"""A loss and chainable estimators whose gradients depend less on the quirks of one surrogate."""

import copy
import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from advgen.templates.blocks.losses import log_odds
from advgen.templates.blocks.problem import Estimator, Problem
from advgen.templates.blocks.rows import Rows
from advgen.templates.blocks.spaces import clip
from advgen.templates.blocks.warps import on_black, pixel_places, turned_places, with_moved_labels

View = Callable[[Rows, Tensor], tuple[Rows, Tensor]]


def centred_score(scores: Tensor, rows: Rows) -> Tensor:
    """The label's score over the mean. The surrogate's runner-up need not be the victim's."""
    return rows.sign * (scores.gather(1, rows.labels[:, None])[:, 0] - scores.mean(1))


def transferable_score(scores: Tensor, rows: Rows) -> Tensor:
    """Among few classes, two models do tend to agree on the runner-up, so there it counts."""
    return (log_odds if scores.shape[1] < 100 else centred_score)(scores, rows)


def seen_through(problem: Problem, view: View) -> Problem:
    viewed = copy.copy(problem)
    viewed.objective = lambda inner, rows, images: problem.objective(inner, *view(rows, images))
    return viewed


def unconfirmed(outcome: Rows, delta: Tensor) -> Rows:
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
) -> Rows:
    """The gradient of a randomly shrunken and padded image. Label maps follow it."""

    def view(rows: Rows, images: Tensor) -> tuple[Rows, Tensor]:
        luck, amount, place = images.new_empty(len(images), 4, 1, 1).uniform_().split([1, 1, 2], 1)
        lost = shrink_by * amount * (luck < diversity)
        offset = lost * (place - 0.5) * pixel_places(images)[:, :, -1:, -1:]
        places = turned_places(images, torch.zeros_like(lost), offset, 1 - lost)
        return with_moved_labels(rows, places), clip(on_black(images, places))

    return unconfirmed(estimator(seen_through(problem, view), rows, delta), delta)


def scale_copies(
    problem: Problem, rows: Rows, delta: Tensor, *, estimator: Estimator, copies: int = 5
) -> Rows:
    """The mean gradient over the image and copies of a half, a quarter, ... of its brightness."""

    def dimmed(halvings: int) -> Problem:
        return seen_through(problem, lambda rows, images: (rows, images / 2**halvings))

    outcome = estimator(problem, rows, delta)
    dim = sum(estimator(dimmed(each), rows, delta).gradient for each in range(1, copies))
    outcome.gradient = (outcome.gradient + dim) / copies
    return outcome


def smoothed(
    problem: Problem, rows: Rows, delta: Tensor, *, estimator: Estimator, kernel_sigma: float = 1.0
) -> Rows:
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
    direction = problem.distance.steepest(gradient, delta, rows)
    return rows.radius * direction.abs().mean((1, 2, 3), keepdim=True)


def look_ahead(
    problem: Problem,
    rows: Rows,
    delta: Tensor,
    *,
    estimator: Estimator,
    step: float = 0.25,
    decay: float = 1.0,
) -> Rows:
    """Nesterov's gradient: taken where the velocity of `momentum` is about to lead."""
    if not hasattr(rows, "velocity"):
        return estimator(problem, rows, delta)
    length = step * decay * typical_change(problem, rows, delta, rows.velocity)
    ahead = (delta - length * rows.velocity).clamp(rows.low, rows.high)
    return unconfirmed(estimator(problem, rows, ahead), delta)


def variance_tuned(
    problem: Problem,
    rows: Rows,
    delta: Tensor,
    *,
    estimator: Estimator,
    draws: int = 5,
    vicinity: float = 1.5,
) -> Rows:
    """Adds by how much the mean gradient nearby differed from the gradient, one step ago."""
    outcome = estimator(problem, rows, delta)
    own, nearby = outcome.gradient, torch.zeros_like(delta)
    reach = vicinity * typical_change(problem, rows, delta, own)
    for _ in range(draws):
        neighbour = delta + reach * torch.empty_like(delta).uniform_(-1, 1)
        nearby += estimator(problem, rows, neighbour.clamp(rows.low, rows.high)).gradient / draws
    outcome.gradient = own + getattr(rows, "tuning", 0)
    rows.tuning = nearby - own
    return outcome
