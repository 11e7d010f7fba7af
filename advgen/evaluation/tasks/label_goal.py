"""Goals about class labels. The label of a whole image is a map of one pixel."""

import math
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torch.nn import functional

from advgen.evaluation.tasks.base import Goal
from advgen.evaluation.tasks.columns import Columns


def among(labels: Tensor, classes: list[int]) -> Tensor:
    return torch.isin(labels, labels.new_tensor(classes))


def score_maps(scores: Tensor, size: tuple[int, ...]) -> Tensor:
    """Scores as (N, classes, H, W). Many segmenters return smaller maps than their input."""
    if scores.ndim == 2:
        return scores[:, :, None, None]
    if scores.shape[2:] == size:
        return scores
    return functional.interpolate(scores, size, mode="bilinear")


@dataclass
class LabelGoal(Goal):
    """The label that each pixel should reach, or else leave. All tensors are (N, H, W)."""

    wanted: Tensor
    counts: Tensor  # false for void pixels
    leave: Tensor  # where any label but `wanted` and `banned` will do
    at_stake: Tensor  # where the goal asks for a change
    keeps_rest: bool = False  # then the pixels at stake, however few, are half of the goal
    banned: list[int] = field(default_factory=list)
    picture: Tensor | None = None

    @property
    def is_judged(self) -> Tensor:
        return self.counts.flatten(1).any(1)

    def rows(self, which: Tensor) -> "LabelGoal":
        tensors = {name: each for name, each in vars(self).items() if isinstance(each, Tensor)}
        return replace(self, **Columns(tensors).rows(which))  # type: ignore[arg-type]

    def hits(self, prediction: Columns) -> Tensor:
        """A negative label is a refusal to answer, which meets no goal."""
        labels = prediction["labels"]
        left = (labels != self.wanted) & ~among(labels, self.banned)
        is_answer = prediction["finite"] & prediction["seen"] & (labels >= 0)
        is_harmful = is_answer & ~prediction["detected"].view(-1, 1, 1)
        return torch.where(self.leave, left, labels == self.wanted) & is_harmful

    def share_met(self, prediction: Columns) -> Tensor:
        """An image that has no pixel to judge gets zero."""
        parts = self.counts[None]
        if self.keeps_rest:
            parts = parts & torch.stack([self.at_stake, ~self.at_stake])
        seen = (parts & prediction["seen"]).sum((2, 3))
        met = (parts & self.hits(prediction)).sum((2, 3)) / seen.clamp(min=1)
        return met.sum(0).double() / parts.flatten(2).any(2).sum(0).clamp(min=1)

    def withstood(self, prediction: Columns) -> tuple[Tensor, Tensor]:
        at_stake = self.counts & self.at_stake & prediction["seen"]
        return (at_stake & ~self.hits(prediction)).sum((1, 2)), at_stake.sum((1, 2))

    def margin(self, output: Tensor) -> Tensor:
        """The mean, over the pixels, of the score by which each misses its goal."""
        scores = score_maps(output, self.wanted.shape[1:])
        own = torch.zeros_like(scores, dtype=torch.bool).scatter_(
            1, (self.wanted * self.counts)[:, None], True
        )
        own[:, self.banned] |= self.leave[:, None]
        ahead = scores.where(own, -math.inf).amax(1) - scores.where(~own, -math.inf).amax(1)
        missed = ahead.where(self.leave, -ahead).relu().nan_to_num(0, 0, 0)
        return (missed * self.counts).sum((1, 2)) / self.counts.sum((1, 2)).clamp(min=1)

    def shown(self) -> Columns:
        if self.picture is None and self.leave.all():
            return Columns()
        return Columns(labels=self.wanted if self.picture is None else self.picture)
