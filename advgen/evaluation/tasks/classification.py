"""Classification: one class for each image."""

from collections import defaultdict
from collections.abc import Mapping
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from advgen.evaluation.pictures import Panel
from advgen.evaluation.tasks.base import ClassRow, Example, Model, wilson
from advgen.evaluation.tasks.class_labels import ClassLabelTask
from advgen.evaluation.tasks.columns import Columns
from advgen.evaluation.tasks.label_goal import LabelGoal, among
from advgen.evaluation.tasks.outputs import prediction_in


class Classification(ClassLabelTask):
    is_graded = False

    @staticmethod
    def recognises(output: Any, images: Tensor) -> bool:
        return prediction_in(output, images).ndim == 2

    def known(self, labels: Tensor, clean: Columns) -> Tensor:
        return torch.ones_like(labels, dtype=torch.bool)

    def label_advice(self, clean: Tensor, label: int | None) -> str:
        shape = "the model does classification, so y must hold one class for each image"
        return shape if label is None else ""

    def labels_for_attack(self, truth: Columns) -> Tensor:
        return truth["labels"].flatten()

    @staticmethod
    def as_target(prediction: Columns) -> int:
        return int(prediction["labels"])

    def confusing_goal(self, model: Model, x: Tensor, clean: Tensor, counts: Tensor) -> LabelGoal:
        """A class loses its images, or takes those on which it is the runner-up."""
        classes = self.goal_values["classes"]
        region = among(clean, classes)
        if self.goal_values["grow"] < 0:
            return LabelGoal(clean, counts, region, region, True)
        if self.classes is None:
            second = torch.full_like(clean, classes[0])
        else:
            second = model.in_batches(x, model.read).topk(2, 1).indices[:, 1].view_as(clean)
        wanted = second.where(among(second, classes) & ~region, clean)
        return LabelGoal(wanted, counts, torch.zeros_like(counts), wanted != clean, True)

    def is_chance(self, right: int, total: int, chance: float) -> bool:
        low, high = wilson(right, total, 0.99)
        return low <= chance + 0.01 and high < chance + 0.45 * (1 - chance)

    def per_image(self, truth: Columns, clean: Columns, attacked: Columns) -> dict[str, Tensor]:
        columns = {"label": truth, "clean": clean, "attacked": attacked}
        return {name: each["labels"].flatten() for name, each in columns.items()}

    def class_rows(self, results: Mapping[str, Any]) -> list[ClassRow]:
        groups = defaultdict(list)
        names = "label", "scored", "in_context", "clean_accuracy", "robust_accuracy"
        for label, scored, inside, *pair in zip(*map(results["per_image"].get, names), strict=True):
            if scored and inside and None not in pair:
                groups[label].append(pair)
        return [
            ClassRow(self.class_name(label), len(pairs), *map(fmean, zip(*pairs, strict=True)))
            for label, pairs in sorted(groups.items())
        ]

    def panels(self, example: Example, before: Panel, change: Panel, after: Panel) -> list[Panel]:
        first, second = self._caption(example.clean), self._caption(example.attacked)
        return [(f"before: {first}", before[1]), change, (f"after: {second}", after[1])]

    def _caption(self, prediction: Columns) -> str:
        if prediction["detected"]:
            return "detected"
        return self.class_name(int(prediction["labels"])) if prediction["finite"] else "NaN"


TASK = Classification
