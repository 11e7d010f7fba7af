"""Targets: the labels that each pixel should leave (sign 1) or reach (sign -1), with weights."""

from collections.abc import Sequence

import torch
from torch import Tensor

from advgen.templates.blocks.maps import among, dilate, move, nearest_label
from advgen.templates.blocks.problem import Problem
from advgen.templates.blocks.rows import Rows

USUAL_VOID = 255  # the label that most data sets give to pixels of no class


def untargeted(problem: Problem, rows: Rows) -> Rows:
    """Away from the true labels; without any, away from the clean prediction."""
    y = problem.predict(rows) if problem.y is None else problem.y[rows.index.cpu()]
    labels = y.to(rows.index).reshape(len(y), *(y.shape[-2:] if y.ndim > 2 else (1, 1)))
    ones = torch.ones_like(labels, dtype=torch.float32)
    return Rows(labels=labels, sign=ones, weight=ones)


def labelled_pixels(problem: Problem, rows: Rows, labels: Tensor, void: int) -> Tensor:
    """Void are negative labels, `void`, and 255 unless the model has that class."""
    labelled = (labels >= 0) & (labels != void)
    doubtful = labelled & (labels == USUAL_VOID)
    if doubtful.any() and not 0 < problem.model.outputs <= USUAL_VOID:
        # One query tells. One-hot scores have spare classes, so the class must really be in use.
        image = doubtful.flatten(1).any(1).nonzero()[0]
        if clean_scores(problem, rows[image])[:, USUAL_VOID:].any():
            return labelled
    return labelled & ~doubtful


def untargeted_pixels(problem: Problem, rows: Rows, *, void: int = -1) -> Rows:
    """Away from the label of every pixel that has one."""
    labels = untargeted(problem, rows).labels
    counts = labelled_pixels(problem, rows, labels, void)
    sign = rows.x.new_ones(len(labels), 1, 1)
    return Rows(labels=labels * counts, sign=sign, weight=shares(counts))


def shares(weight: Tensor) -> Tensor:
    """Weights that add up to one in each image, or to zero where there are none."""
    return weight / weight.sum((1, 2), keepdim=True).clamp(min=1e-12)


def towards(labels: Tensor, weight: Tensor) -> Rows:
    return Rows(labels=labels, sign=-weight.new_ones(len(labels), 1, 1), weight=weight)


def fixed(labels: Tensor, weight: Tensor) -> Rows:
    """Towards labels that stay where they are if the scene moves."""
    return Rows(**vars(towards(labels, weight)), fixed=labels.new_ones(len(labels)))


def static_class(problem: Problem, rows: Rows, *, target: int | Sequence[int] | Tensor) -> Rows:
    """Towards one class, or towards a class for each image."""
    classes = torch.as_tensor(target, device=rows.x.device).long().flatten()
    if len(classes) not in (1, len(problem.x)):
        raise ValueError(f"the target has {len(classes)} classes for {len(problem.x)} images")
    labels = classes.expand(len(problem.x))[rows.index].view(-1, 1, 1)
    return towards(labels, torch.ones_like(labels, dtype=torch.float32))


def static_map(
    problem: Problem, rows: Rows, *, target: int | Sequence[int] | Tensor, void: int = -1
) -> Rows:
    """Towards one label map, or towards one class everywhere. Void pixels are free."""
    labels = torch.as_tensor(target, device=rows.x.device).long()
    if labels.ndim < 2:
        labels = static_class(problem, rows, target=target).labels
    elif labels.shape != rows.x.shape[2:]:
        raise ValueError(f"the target is {tuple(labels.shape)}, not {tuple(rows.x.shape[2:])}")
    labels = labels.expand_as(rows.x[:, 0])
    counts = labelled_pixels(problem, rows, labels, void)
    return fixed(labels * counts, shares(counts))


def prediction_for(problem: Problem, rows: Rows, *, image: int) -> Rows:
    """Towards what the model predicts for one of the images."""
    chosen = Rows(x=problem.x[image : image + 1].to(rows.x), index=rows.index.new_tensor([image]))
    labels = problem.predict(chosen).expand(len(rows.x), -1, -1)
    return fixed(labels, shares(torch.ones_like(labels)))


def editing(labels: Tensor, edited: Tensor, focus: float) -> Rows:
    """Towards an edited prediction. However few the edited pixels are, they weigh `focus`."""
    weight = shares(focus * shares(edited) + (1 - focus) * shares(~edited))
    return Rows(**vars(towards(labels, weight)), edited=edited)


def remove_regions(
    problem: Problem, rows: Rows, *, remove: Sequence[int], focus: float = 0.5
) -> Rows:
    """Towards the prediction with some classes painted over by the nearest other class."""
    before = problem.predict(rows)
    gone = among(before, remove)
    filled = torch.stack(list(map(nearest_label, before, ~gone, gone)))
    # An image that shows nothing else has no neighbour to fill from.
    other = min(set(range(len(remove) + 1)) - set(remove))
    return editing(filled.masked_fill(among(filled, remove), other), gone, focus)


def hide_regions(
    problem: Problem, rows: Rows, *, remove: Sequence[int], focus: float = 0.5
) -> Rows:
    """Pixels of the removed classes get any other label, and the rest keep theirs."""
    labels = problem.predict(rows)
    goal = editing(labels, among(labels, remove), focus)
    goal.sign = 2 * goal.edited.float() - 1
    return goal


def remove_labels(problem: Problem, rows: Rows, *, remove: Sequence[int]) -> Rows:
    """Images of the removed classes get any other label, and the rest keep theirs."""
    labels = problem.predict(rows)
    sign = 2 * among(labels, remove).float() - 1
    return Rows(labels=labels, sign=sign, weight=sign.abs())


def reshape_regions(
    problem: Problem,
    rows: Rows,
    *,
    classes: Sequence[int],
    grow: int = 0,
    shift: Sequence[int] = (0, 0),
    focus: float = 0.5,
) -> Rows:
    """Towards the prediction with some classes moved, then grown or shrunk."""
    before = problem.predict(rows)
    region = among(before, classes)
    moved = move(region, *shift)
    shape = dilate(moved, grow) if grow >= 0 else ~dilate(~moved, -grow)
    figure = torch.stack(list(map(nearest_label, move(before, *shift), moved, shape & ~moved)))
    ground = torch.stack(list(map(nearest_label, before, ~region, region & ~shape)))
    after = torch.where(shape, figure, ground)
    return editing(after, after != before, focus)


def clean_scores(problem: Problem, rows: Rows) -> Tensor:
    return problem.model.in_chunks(lambda r: Rows(of=problem.model(r.x, r.index)), rows).of


def least_likely(problem: Problem, rows: Rows) -> Rows:
    """Towards the class that scores lowest on the clean image, or on each of its pixels."""

    def lowest(rows: Rows) -> Rows:
        return Rows(y=problem.model(rows.x, rows.index).argmin(1))

    labels = problem.model.in_chunks(lowest, rows).y
    return towards(labels, shares(torch.ones_like(labels)))


def resize_class(problem: Problem, rows: Rows, *, classes: Sequence[int], grow: int = 0) -> Rows:
    """Growing classes take the images where they are the runner-up; shrinking ones lose theirs."""
    scores = clean_scores(problem, rows)
    labels = scores.max(1).indices
    inside = among(labels, classes)
    sign = -torch.ones_like(labels, dtype=torch.float32)
    if grow < 0:
        return Rows(labels=labels, sign=torch.where(inside, -sign, sign), weight=-sign)
    best = scores[:, list(classes)].max(1)
    runner_up = ~inside & (best.values >= scores.topk(2, 1).values[:, 1])
    return towards(torch.where(runner_up, labels.new_tensor(classes)[best.indices], labels), -sign)
