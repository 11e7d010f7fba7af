"""Classification: one class for each image."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from advgen.templates.blocks.core.targets import among, chosen_classes, given_or_predicted, towards
from advgen.templates.blocks.losses import own_and_rivals, rival_margin
from advgen.templates.blocks.problem import Optimizer, Problem
from advgen.templates.blocks.rows import Goal, Rows

ROUNDING = 1e-5  # the relative error of a score that a success has to survive


def untargeted(problem: Problem, rows: Rows) -> Goal:
    """Away from the true label; without one, away from the clean prediction."""
    labels = given_or_predicted(problem, rows).reshape(len(rows.x), 1, 1)
    ones = torch.ones_like(labels, dtype=torch.float32)
    return Goal(labels=labels, sign=ones, weight=ones)


def static_class(problem: Problem, rows: Rows, *, target: int | Sequence[int] | Tensor) -> Goal:
    """Towards one class, or towards a class for each image."""
    labels = chosen_classes(problem, rows, target)
    return towards(labels, torch.ones_like(labels, dtype=torch.float32))


def remove_labels(problem: Problem, rows: Rows, *, remove: Sequence[int]) -> Goal:
    """Images of the removed classes get any other label, and the rest keep theirs."""
    labels = problem.predict(rows)
    sign = 2 * among(labels, remove).float() - 1
    return Goal(labels=labels, sign=sign, weight=sign.abs())


def resize_class(problem: Problem, rows: Rows, *, classes: Sequence[int], grow: int = 0) -> Goal:
    """Growing classes take the images where they are the runner-up; shrinking ones lose theirs."""
    scores = problem.model.read(rows)
    labels = scores.max(1).indices
    inside = among(labels, classes)
    sign = -torch.ones_like(labels, dtype=torch.float32)
    if grow < 0:
        return Goal(labels=labels, sign=torch.where(inside, -sign, sign), weight=-sign)
    best = scores[:, list(classes)].max(1)
    runner_up = ~inside & (best.values >= scores.topk(2, 1).values[:, 1])
    return towards(torch.where(runner_up, labels.new_tensor(classes)[best.indices], labels), -sign)


def towards_rival(
    problem: Problem, rows: Rows, *, optimizer: Optimizer, place: int = 1
) -> Iterator[None]:
    """Runs an optimiser against one wrong class: the one in this place on the clean image."""
    _, rivals = own_and_rivals(problem.model.read(rows), rows)
    rows.rival = rivals.topk(min(int(place), rivals.shape[1] - 1), 1).indices[:, -1]
    yield from optimizer(replace(problem, loss=rival_margin), rows)


def label_met(scores: Tensor, rows: Rows) -> Tensor:
    """One where the label meets the goal by more than rounding could undo. NaN never does."""
    own, rivals = own_and_rivals(scores, rows)
    return (rows.sign * (own - rivals.amax(1)) < -ROUNDING * own.abs()).float().flatten()


def label_met_clearly(scores: Tensor, rows: Rows) -> Tensor:
    """One where the goal is met by more than rounding could undo, even at scores near zero."""
    own, rivals = own_and_rivals(scores, rows)
    rounding = ROUNDING * own.abs().maximum(scores.abs().sort(1).values[:, scores.shape[1] // 2])
    return (rows.sign * (own - rivals.amax(1)) < -rounding).float().flatten()
