"""Semantic segmentation: one class for each pixel."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from advgen.templates.blocks.core.targets import (
    among,
    chosen_classes,
    given_or_predicted,
    normalised_weights,
    towards,
)
from advgen.templates.blocks.gradients.backpropagation import backprop
from advgen.templates.blocks.losses import is_unmet, margin, progress_of, rival_margin
from advgen.templates.blocks.outputs import Reader
from advgen.templates.blocks.problem import Loss, Problem
from advgen.templates.blocks.rows import Goal, Rows
from advgen.templates.blocks.scopes.feeds import Minibatches

USUAL_VOID = 255  # the label that most data sets give to pixels of no class


def upsampled(network: Any, images: Tensor, *, reader: Reader) -> Tensor:
    """Scores at the size of the images; many segmenters return smaller ones."""
    scores = reader(network, images)
    if scores.shape[2:] == images.shape[2:]:
        return scores
    return functional.interpolate(scores, images.shape[2:], mode="bilinear")


def pixels_met(scores: Tensor, rows: Rows, *, share: float = 0.9) -> Tensor:
    """Above zero once more than `share` of the pixels, by weight, meet the goal."""
    top = scores.max(1)
    hit = ((top.indices == rows.labels) == (rows.sign < 0)) & top.values.isfinite()
    lost = (rows.weight * ~hit).sum((1, 2))
    return torch.where(rows.weight.flatten(1).any(1), 1 - lost / (1 - share), -1)


def labelled_pixels(problem: Problem, rows: Rows, labels: Tensor, void: int) -> Tensor:
    """Void are negative labels, `void`, and 255 unless the model has that class."""
    labelled = (labels >= 0) & (labels != void)
    doubtful = labelled & (labels == USUAL_VOID)
    if doubtful.any() and not 0 < problem.model.outputs <= USUAL_VOID:
        # One query tells. One-hot scores have spare classes, so the class must really be in use.
        image = doubtful.flatten(1).any(1).nonzero()[0]
        if problem.model.read(rows[image])[:, USUAL_VOID:].any():
            return labelled
    return labelled & ~doubtful


def untargeted_pixels(problem: Problem, rows: Rows, *, void: int = -1) -> Goal:
    """Away from the label of every pixel that has one."""
    labels = given_or_predicted(problem, rows)
    labels = labels.reshape(len(labels), *labels.shape[-2:])
    counts = labelled_pixels(problem, rows, labels, void)
    return Goal(
        labels=labels * counts,
        sign=rows.x.new_ones(len(labels), 1, 1),
        weight=normalised_weights(counts),
    )


def static_map(
    problem: Problem, rows: Rows, *, target: int | Sequence[int] | Tensor, void: int = -1
) -> Goal:
    """Towards one label map, or towards one class everywhere. Void pixels are free."""
    labels = torch.as_tensor(target, device=rows.x.device).long()
    if labels.ndim < 2:
        labels = chosen_classes(problem, rows, target)
    elif labels.shape != rows.x.shape[2:]:
        raise ValueError(f"the target is {tuple(labels.shape)}, not {tuple(rows.x.shape[2:])}")
    labels = labels.expand_as(rows.x[:, 0])
    counts = labelled_pixels(problem, rows, labels, void)
    return replace(towards(labels * counts, normalised_weights(counts)), is_fixed=True)


def edited_goal(labels: Tensor, edited: Tensor, focus: float) -> Goal:
    """Towards an edited prediction. However few the edited pixels are, they weigh `focus`."""
    weight = normalised_weights(
        focus * normalised_weights(edited) + (1 - focus) * normalised_weights(~edited)
    )
    return replace(towards(labels, weight), edited=edited)


def remove_regions(
    problem: Problem, rows: Rows, *, remove: Sequence[int], focus: float = 0.5
) -> Goal:
    """Towards the prediction with some classes painted over by the nearest other class."""
    before = problem.predict(rows)
    gone = among(before, remove)
    filled = torch.stack(list(map(nearest_label, before, ~gone, gone)))
    # An image that shows nothing else has no neighbour to fill from.
    other = min(set(range(len(remove) + 1)) - set(remove))
    return edited_goal(filled.masked_fill(among(filled, remove), other), gone, focus)


def hide_regions(
    problem: Problem, rows: Rows, *, remove: Sequence[int], focus: float = 0.5
) -> Goal:
    """Pixels of the removed classes get any other label, and the rest keep theirs."""
    labels = problem.predict(rows)
    goal = edited_goal(labels, among(labels, remove), focus)
    goal.sign = 2 * goal.edited.float() - 1
    return goal


def reshape_regions(
    problem: Problem,
    rows: Rows,
    *,
    classes: Sequence[int],
    grow: int = 0,
    shift: Sequence[int] = (0, 0),
    focus: float = 0.5,
) -> Goal:
    """Towards the prediction with some classes moved, then grown or shrunk."""
    before = problem.predict(rows)
    region = among(before, classes)
    moved = move(region, *shift)
    shape = dilate(moved, grow) if grow >= 0 else ~dilate(~moved, -grow)
    figure = torch.stack(list(map(nearest_label, move(before, *shift), moved, shape & ~moved)))
    ground = torch.stack(list(map(nearest_label, before, ~region, region & ~shape)))
    after = torch.where(shape, figure, ground)
    return edited_goal(after, after != before, focus)


def nearest_label(labels: Tensor, source: Tensor, wanted: Tensor) -> Tensor:
    """One (H, W) map, with each `wanted` pixel given the label of the nearest `source` pixel."""
    height, width = labels.shape
    far = 2 * (height + width)
    row = torch.arange(height, device=labels.device, dtype=torch.int32)[:, None]
    column = torch.arange(width, device=labels.device, dtype=torch.int32)
    # Euclidean distance separates: first the nearest source in each column, then the best column.
    above = torch.where(source, row, -far).cummax(0).values
    below = torch.where(source, row, far).flip(0).cummin(0).values.flip(0)
    nearest_row = torch.where(row - above <= below - row, above, below)
    vertical = (nearest_row - row).float().square()
    filled = labels.clone()
    for pixels in (wanted & source.any()).nonzero().split(4096):
        i, j = pixels.T
        best = (vertical[i] + (column - j[:, None]).square()).min(1).indices
        filled[i, j] = labels[nearest_row[i, best], best]
    return filled


def dilate(region: Tensor, pixels: int) -> Tensor:
    """Regions (N, H, W) grown by some pixels along rows, columns and diagonals."""
    grown = functional.max_pool2d(region.float(), (1, 2 * pixels + 1), 1, (0, pixels))
    return functional.max_pool2d(grown, (2 * pixels + 1, 1), 1, (pixels, 0)) > 0


def move(maps: Tensor, down: int, right: int) -> Tensor:
    """Maps (N, H, W) moved, with zeros where nothing moves in."""
    height, width = maps.shape[1:]
    down, right = max(-height, min(height, down)), max(-width, min(width, right))
    padded = functional.pad(maps, (max(right, 0), max(-right, 0), max(down, 0), max(-down, 0)))
    return padded[:, max(-down, 0) :, max(-right, 0) :][:, :height, :width]


def soft_miss(scores: Tensor, rows: Rows, *, softness: float = 0.5) -> Tensor:
    """A smooth count of the pixels that miss the goal, which sharpens as the search goes on."""
    gap = margin(scores, rows)
    typical = (rows.weight * gap.detach().abs()).sum((1, 2), keepdim=True).clamp(min=1e-12)
    sharpening = 0.1 ** progress_of(rows)
    return torch.sigmoid(gap / (softness * typical * sharpening))


def class_balanced(scores: Tensor, rows: Rows, *, loss: Loss, balance: float = 1.0) -> Tensor:
    """Small classes weigh more; at `balance` 1, every class of an image weighs the same."""
    labels, weight = rows.labels.flatten(1), rows.weight.flatten(1)
    areas = weight.new_zeros(scores.shape[:2]).scatter_add_(1, labels, weight)
    # The floor keeps a class of a few stray pixels from taking over.
    factor = areas.clamp(min=1e-3).pow(-balance).gather(1, labels)
    factor = factor / (factor * weight).sum(1, keepdim=True).clamp(min=1e-12)
    return factor.view(rows.labels.shape) * loss(scores, rows)


def plausible(scores: Tensor, rows: Rows, *, loss: Loss, plausibility: float = 1.0) -> Tensor:
    """Adds the expected share of neighbouring pixels that differ: real scenes have few edges."""
    best = scores.detach().topk(2, 1).values
    # Soft only near ties, whatever the scale of the scores.
    temperature = 0.25 * (best[:, :1] - best[:, 1:]).mean((2, 3), keepdim=True) + 1e-12
    p = (scores / temperature).softmax(1)
    differing = (1 - (p[:, :, 1:] * p[:, :, :-1]).sum(1)).sum((1, 2))
    differing = differing + (1 - (p[..., 1:] * p[..., :-1]).sum(1)).sum((1, 2))
    return loss(scores, rows) + plausibility * differing.view(-1, 1, 1) / p[0, 0].numel()


class EditBalanced(Minibatches):
    """For goals that edit a small class: every edited pixel of the set weighs the same.

    Half of the steps draw images by how many such pixels they have.
    """

    def __init__(self, *, minibatch: int = 1, emphasis: float = 0.1) -> None:
        super().__init__(minibatch=minibatch)
        self.emphasis = emphasis
        self.edited: dict[int, float] = {}

    def next_images(self, problem: Problem) -> Rows:
        if any(self.edited.values()) and torch.rand((), device="cpu") < 0.5:
            seen = torch.tensor(list(self.edited.items()), device="cpu", dtype=torch.float64)
            drawn = seen[:, 1].multinomial(self.minibatch, replacement=True)
            images = problem.load(seen[drawn, 0].long())
        else:
            images = super().next_images(problem)
        edited = images.edited.float()
        self.edited.update(zip(images.index.tolist(), edited.mean((1, 2)).tolist(), strict=True))
        mean_share = max(sum(self.edited.values()) / len(self.edited), 1e-6)
        images.weight = normalised_weights(1 + edited * max(self.emphasis / mean_share - 1, 0))
        return images


def rival_sweep(problem: Problem, rows: Rows, *, rivals: int = 20) -> Iterator[None]:
    """Sends the pixels that still miss the goal towards each rival class in turn, at full size.

    This is exact where pixels do not affect each other. Where they do, it stops after one step.
    """

    def unmet_only(scores: Tensor, rows: Rows) -> Tensor:
        rows.rival = (rows.labels + offset) % scores.shape[1]
        return rival_margin(scores, rows) * (is_unmet(scores, rows) & (rows.sign > 0))

    sweeping = replace(problem, loss=unmet_only)
    rows.delta = rows.best
    for offset, _ in enumerate(problem.model.schedule(rivals + 1), 1):
        outcome = sweeping.evaluate(rows, rows.delta, backprop)
        if offset >= problem.model.outputs or (outcome.met < rows.met).all():
            return
        direction = problem.distance.steepest(outcome.gradient, rows.delta, rows.ball)
        rows.delta = problem.distance.project(rows.delta + 2 * rows.radius * direction, rows.ball)
        yield
