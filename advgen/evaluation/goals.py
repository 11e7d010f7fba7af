"""Whether predictions meet a goal. Targets are derived anew, by other means than the attack's."""

from dataclasses import dataclass, field
from typing import Any

import numpy
import torch
from scipy import ndimage
from torch import Tensor

from advgen.evaluation.errors import InputError
from advgen.evaluation.subject import DETECTED, NO_LABEL, UNSEEN, Subject
from advgen.ontology.label_map import LabelMap
from advgen.ontology.spec import Spec

SUCCESS_SHARE = 0.9  # of a label map, with the edited pixels and the rest weighing the same
VOID = 255


@dataclass
class Goal:
    """For some images: the label that each pixel should reach, or else the labels to leave."""

    wanted: Tensor  # (N, H, W)
    counts: Tensor  # false for void pixels
    leave: Tensor  # where any label but `wanted` and `banned` will do
    edited: Tensor | None = None  # for goals that keep the rest of the prediction
    banned: list[int] = field(default_factory=list)
    labels: Tensor | None = None  # what the picture shows, if not `wanted`

    def hits(self, predicted: Tensor) -> Tensor:
        left = (predicted != self.wanted) & ~_among(predicted, self.banned)
        is_label = ~_among(predicted, [NO_LABEL, UNSEEN, DETECTED])
        return torch.where(self.leave, left, predicted == self.wanted) & is_label

    def share_met(self, predicted: Tensor) -> Tensor:
        """For each image. One that has no pixel to judge gets zero."""
        hits = self.hits(predicted)
        parts = (
            [self.counts]
            if self.edited is None
            else [self.counts & e for e in (self.edited, ~self.edited)]
        )
        sizes = torch.stack([part.sum((1, 2)) for part in parts])
        seen = torch.stack([(part & (predicted != UNSEEN)).sum((1, 2)) for part in parts])
        met = torch.stack([(hits & part).sum((1, 2)) for part in parts]) / seen.clamp(min=1)
        return met.sum(0).double() / (sizes > 0).sum(0).clamp(min=1)


def _among(labels: Tensor, classes: list[int]) -> Tensor:
    return torch.isin(labels, labels.new_tensor(classes))


def labelled(spec: Spec, labels: Tensor) -> Tensor:
    """Where labels are not void."""
    if "task.segmentation" not in spec:
        return torch.ones_like(labels, dtype=torch.bool)
    void = spec.values("task.segmentation").get("void", VOID)
    return (labels >= 0) & (labels != VOID) & (labels != void)


def goal_of(
    spec: Spec, subject: Subject, x: Tensor, y: Tensor, clean: Tensor, index: Tensor
) -> Goal:
    name = spec.chosen("specificity")[0]
    values, counts = spec.values(f"specificity.{name}"), labelled(spec, y)
    nowhere = torch.zeros_like(counts)
    if name == "untargeted":
        return Goal(y, counts, ~nowhere)
    if name == "static-target":
        wanted = _static(values["target"], clean, index)
        is_free = ~labelled(spec, wanted) if not isinstance(values["target"], int) else nowhere
        return Goal(wanted, counts & ~is_free, nowhere)
    region = _among(clean, values.get("remove") or values["classes"])
    if name == "dynamic-target":
        return Goal(
            clean, counts, region, region, values["remove"], _filled(clean, ~region, region)
        )
    if "task.segmentation" in spec:
        wanted = _reshaped(clean, region, values.get("grow", 0), values.get("shift", (0, 0)))
    elif values["grow"] < 0:
        return Goal(clean, counts, region, region)
    else:
        wanted = _runner_up(subject, x, clean, values["classes"]).where(~region, clean)
    return Goal(wanted, counts, nowhere, wanted != clean)


def _static(target: Any, clean: Tensor, index: Tensor) -> Tensor:
    if not isinstance(target, LabelMap):
        classes = clean.new_tensor(target).flatten()
        return (classes[index] if len(classes) > 1 else classes).view(-1, 1, 1).expand_as(clean)
    if (target.height, target.width) != clean.shape[1:]:
        size = "x".join(map(str, clean.shape[1:]))
        raise InputError(f"the target is {target.height}x{target.width}, but the output is {size}")
    return torch.from_numpy(target.array()).expand_as(clean)


def _filled(labels: Tensor, source: Tensor, wanted: Tensor) -> Tensor:
    """Each `wanted` pixel with the label of the nearest `source` pixel."""
    result = labels.numpy().copy()
    for image, sources, holes in zip(result, source.numpy(), wanted.numpy(), strict=True):
        if sources.any() and holes.any():
            nearest = ndimage.distance_transform_edt(
                ~sources, return_distances=False, return_indices=True
            )
            image[holes] = image[tuple(nearest)][holes]
    return torch.from_numpy(result)


def _reshaped(clean: Tensor, region: Tensor, grow: int, shift: tuple[int, int]) -> Tensor:
    def moved(maps: Tensor) -> Tensor:
        return torch.from_numpy(ndimage.shift(maps.long().numpy(), (0, *shift), order=0))

    figure, side = moved(region).bool(), 2 * abs(grow) + 1
    spread = ndimage.maximum_filter if grow > 0 else ndimage.minimum_filter
    shape = torch.from_numpy(numpy.asarray(spread(figure.numpy(), (1, side, side), mode="nearest")))
    ground = _filled(clean, ~region, region & ~shape)
    return torch.where(shape, _filled(moved(clean), figure, shape & ~figure), ground)


def _runner_up(subject: Subject, x: Tensor, clean: Tensor, classes: list[int]) -> Tensor:
    scores = subject.in_batches(x, subject.answer)
    if not scores.is_floating_point():
        return torch.full_like(clean, classes[0])
    second = scores.topk(2, 1).indices[:, 1].view_as(clean)
    return second.where(_among(second, classes), clean)
