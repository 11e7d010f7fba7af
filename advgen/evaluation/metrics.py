"""Figures that are pooled over images, a shard at a time."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from advgen.evaluation.goals import Goal, labelled
from advgen.evaluation.subject import DETECTED, NO_LABEL, UNSEEN
from advgen.ontology.spec import Spec
from advgen.synthesizer.filling import DETECTOR

Figures = dict[str, float | list[float | None]]

_GOAL_FIGURES = {
    "static-target": ("target_agreement", None),
    "dynamic-target": ("hidden", "kept"),
    "confusing-target": ("edited", "kept"),
}


@dataclass
class Confusion:
    """The diagonal and the margins of one confusion matrix, which is all that IoU needs."""

    right: Counter[int] = field(default_factory=Counter)
    true: Counter[int] = field(default_factory=Counter)
    predicted: Counter[int] = field(default_factory=Counter)

    def add(self, true: Tensor, predicted: Tensor) -> None:
        columns = true[true == predicted], true, predicted[predicted >= 0]
        for counter, labels in zip((self.right, self.true, self.predicted), columns, strict=True):
            counter.update(dict(enumerate(labels.bincount().tolist())))

    def accuracy(self) -> float:
        return self.right.total() / max(1, self.true.total())

    def class_iou(self) -> list[float | None]:
        """None for a class that no label shows, so that clean and attacked means are comparable."""
        return [
            self.right[c] / (self.true[c] + self.predicted[c] - self.right[c])
            if self.true[c]
            else None
            for c in range(max(self.true, default=-1) + 1)
        ]

    def mean_iou(self) -> float:
        present = [each for each in self.class_iou() if each is not None]
        return sum(present) / max(1, len(present))


@dataclass
class Tally:
    spec: Spec
    clean: Confusion = field(default_factory=Confusion)
    attacked: Confusion = field(default_factory=Confusion)
    parts: dict[str, list[float]] = field(default_factory=dict)  # a numerator and a denominator

    def add(self, y: Tensor, clean: Tensor, attacked: Tensor, goal: Goal, scored: Tensor) -> None:
        counts = labelled(self.spec, y) & scored.view(-1, 1, 1)
        seen = counts & (clean != UNSEEN)
        self.clean.add(y[seen], clean[seen])
        counts &= attacked != UNSEEN
        # An output of NaN is no proof that the attack worked, and a detected image does no harm.
        harm = attacked.where(attacked != NO_LABEL, clean).where(attacked != DETECTED, y)
        self.attacked.add(y[counts], harm[counts])
        if DETECTOR in self.spec:
            self._add("detected", (attacked[scored, 0, 0] == DETECTED).sum(), scored.sum())
        first, second = _GOAL_FIGURES.get(self.spec.chosen("specificity")[0], (None, None))
        hits, judged = goal.hits(attacked), goal.counts & counts
        edited = judged if goal.edited is None else goal.edited
        for name, part in (first, judged & edited), (second, judged & ~edited):
            if name:
                self._add(name, (hits & part).sum(), part.sum())
        if "task.segmentation" in self.spec:
            self._add("boundary_ratio", _boundary(attacked[scored]), _boundary(clean[scored]))
            if classes := self.spec.values("specificity.confusing-target").get("classes"):
                self._add_shape(
                    *(torch.isin(m, m.new_tensor(classes)) & counts for m in (clean, attacked))
                )

    def to_plain(self) -> dict[str, Any]:
        return {"counts": [list(each.items()) for each in self._counters()], "parts": self.parts}

    def merge(self, plain: dict[str, Any]) -> None:
        for counter, counts in zip(self._counters(), plain["counts"], strict=True):
            counter.update(dict(counts))
        for name, (top, bottom) in plain["parts"].items():
            self._add(name, top, bottom)

    def _counters(self) -> list[Counter[int]]:
        return [*vars(self.clean).values(), *vars(self.attacked).values()]

    def _add(self, name: str, top: Tensor | float, bottom: Tensor | float) -> None:
        before = self.parts.get(name, [0.0, 0.0])
        self.parts[name] = [before[0] + float(top), before[1] + float(bottom)]

    def _add_shape(self, before: Tensor, after: Tensor) -> None:
        self._add("area_ratio", after.sum(), before.sum())
        areas = before.sum((1, 2))
        in_both = (areas > 0) & after.any(2).any(1)
        for name, axis in ("moved_down", 2), ("moved_right", 1):
            moved = _centre(after[in_both].sum(axis)) - _centre(before[in_both].sum(axis))
            self._add(name, (moved * areas[in_both]).sum(), areas[in_both].sum())

    def figures(self) -> Figures:
        figures: Figures = {
            "clean_accuracy": self.clean.accuracy(),
            "robust_accuracy": self.attacked.accuracy(),
        }
        if "task.segmentation" in self.spec:
            figures |= {
                "clean_miou": self.clean.mean_iou(),
                "robust_miou": self.attacked.mean_iou(),
            }
            figures |= {
                "clean_iou": self.clean.class_iou(),
                "robust_iou": self.attacked.class_iou(),
            }
        return figures | {
            name: top / bottom for name, (top, bottom) in self.parts.items() if bottom
        }


def _centre(profile: Tensor) -> Tensor:
    positions = torch.arange(profile.shape[1], device=profile.device)
    return (profile * positions).sum(1) / profile.sum(1)


def _boundary(labels: Tensor) -> Tensor:
    """Neighbouring pixels that differ. Speckled maps have many more than real scenes do."""
    maps = labels.float().masked_fill(labels == UNSEEN, torch.nan)
    return (maps.diff(dim=1).abs() > 0).sum() + (maps.diff(dim=2).abs() > 0).sum()
