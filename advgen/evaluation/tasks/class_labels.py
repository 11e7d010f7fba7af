"""What the tasks share that predict one class for each image or pixel.

A prediction has `labels`, and the masks `finite` (the scores were not NaN) and `seen` (the pixel
stayed in the frame of a warp or a camera). The truth has `labels` and the mask `known`.
"""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from advgen.evaluation.checks import Check
from advgen.evaluation.errors import InputError
from advgen.evaluation.tasks.base import SHARE, Counts, Figures, Model, Task
from advgen.evaluation.tasks.class_scores import class_scores_of
from advgen.evaluation.tasks.columns import Columns
from advgen.evaluation.tasks.label_goal import LabelGoal, among, score_maps
from advgen.ontology.label_map import LabelMap

LEAST_LIKELY = "least-likely"
GOAL_FIGURES = {  # of the pixels that the goal is about, and of the rest
    "static-target": ("target_agreement", None),
    "dynamic-target": ("hidden", "kept"),
    "confusing-target": ("edited", "kept"),
}
GOAL_FORMATS = {
    "target_agreement": ("agreement with the target", SHARE),
    "hidden": ("share of the removed classes hidden", SHARE),
    "edited": ("share of the edit achieved", SHARE),
    "kept": ("share of the rest kept", SHARE),
}


def ratio(name: str, top: Tensor | float, bottom: Tensor | float) -> dict[str, float]:
    """The counts of a figure that is one sum over another."""
    return {f"{name}/top": float(top), f"{name}/bottom": float(bottom)}


class ClassLabelTask(Task):
    figure_formats = GOAL_FORMATS
    reader_for = staticmethod(class_scores_of)

    @staticmethod
    def decode(output: Tensor, images: Tensor) -> Columns:
        if output.is_floating_point():
            top = score_maps(output, images.shape[2:]).max(1)
            labels, finite = top.indices, ~top.values.isnan()
        else:
            labels = output.reshape(len(output), *(output.shape[2:] or (1, 1)))
            finite = torch.ones_like(labels, dtype=torch.bool)
        return Columns(labels=labels, finite=finite, seen=torch.ones_like(finite))

    def has_nan(self, prediction: Columns) -> bool:
        return not prediction["finite"].all()

    def without_nan(self, attacked: Columns, clean: Columns) -> Columns:
        is_answer = attacked["finite"] & (attacked["labels"] >= 0)
        return attacked.having(
            **{name: attacked[name].where(is_answer, clean[name]) for name in ("labels", "finite")}
        )

    @abstractmethod
    def known(self, labels: Tensor, clean: Columns) -> Tensor:
        """Where labels are not void."""

    @abstractmethod
    def label_advice(self, clean: Tensor, label: int | None) -> str:
        """How to fix labels of the wrong shape, or else this label that is no class."""

    def truth(self, labels: Tensor | None, clean: Columns) -> Columns:
        if labels is None:
            labels = clean["labels"].relu()
            return Columns(labels=labels, known=self.known(labels, clean) & clean["finite"])
        if labels.shape != clean["labels"].shape:
            raise InputError(self.label_advice(clean["labels"], None))
        known = self.known(labels, clean)
        used = labels[known]
        outside = used[(used < 0) | (used >= (self.classes or 2**31))]
        if len(outside):
            label = int(outside[0])
            problem = f"y has the label {label}, but the model has {self.classes} classes"
            raise InputError(problem + self.label_advice(clean["labels"], label))
        return Columns(labels=labels, known=known)

    @property
    def goal_name(self) -> str:
        return self.spec.chosen("specificity")[0]

    @property
    def goal_values(self) -> dict[str, Any]:
        return self.spec.values(f"specificity.{self.goal_name}")

    def goal(
        self, model: Model, x: Tensor, truth: Columns, clean: Columns, index: Tensor
    ) -> LabelGoal:
        counts, predicted = truth["known"], clean["labels"]
        nowhere = torch.zeros_like(counts)
        if self.goal_name == "untargeted":
            return LabelGoal(truth["labels"], counts, ~nowhere, ~nowhere)
        if self.goal_name == "static-target":
            wanted = self._static_target(model, x, predicted, index)
            if isinstance(self.goal_values["target"], LabelMap):
                counts = counts & self.known(wanted, clean)
            return LabelGoal(wanted, counts, nowhere, wanted != truth["labels"])
        if self.goal_name == "dynamic-target":
            removed = self.goal_values["remove"]
            region = among(predicted, removed)
            return LabelGoal(predicted, counts, region, region, True, removed)
        return self.confusing_goal(model, x, predicted, counts)

    @abstractmethod
    def confusing_goal(self, model: Model, x: Tensor, clean: Tensor, counts: Tensor) -> LabelGoal:
        """Some classes change their size or place."""

    def _static_target(self, model: Model, x: Tensor, clean: Tensor, index: Tensor) -> Tensor:
        target = self.goal_values["target"]
        if target == LEAST_LIKELY:
            size = clean.shape[1:]
            return model.in_batches(x, lambda each: score_maps(model.read(each), size).argmin(1))
        if not isinstance(target, LabelMap):
            classes = clean.new_tensor(target).flatten()
            return (classes[index] if len(classes) > 1 else classes).view(-1, 1, 1).expand_as(clean)
        if (target.height, target.width) != clean.shape[1:]:
            theirs, ours = f"{target.height}x{target.width}", "x".join(map(str, clean.shape[1:]))
            raise InputError(f"the target is {theirs}, but the model's output is {ours}")
        return torch.from_numpy(target.array()).expand_as(clean)

    def validate(self, images: int) -> None:
        names, values, classes = self.class_names, self.goal_values, self.classes
        target = values.get("target", [])
        if isinstance(target, list) and len(target) not in (0, 1, images):
            raise InputError(f"the target has {len(target)} classes for {images} images")
        if classes is None:
            if target == LEAST_LIKELY:
                raise InputError("the least likely class needs scores, but the model gives labels")
            return
        if names and len(names) > classes:
            raise InputError(f"{len(names)} classes are named, but the model has {classes}")
        if isinstance(target, LabelMap):
            labels = torch.from_numpy(target.array())
            target = labels[self.known(labels, Columns())].unique().tolist()
        targets = target if isinstance(target, list) else [target] * isinstance(target, int)
        for each in [*values.get("remove", []), *values.get("classes", []), *targets]:
            if each >= classes:
                raise InputError(f"the goal names class {each}, but the model has {classes}")
        if len(set(values.get("remove", []))) == classes:
            raise InputError("the goal removes every class of the model")

    def shows(self, labels: Tensor | None, predict: Callable[[], Columns], classes: Any) -> Tensor:
        return among(predict()["labels"] if labels is None else labels, classes).flatten(1).any(1)

    @abstractmethod
    def is_chance(self, right: int, total: int, chance: float) -> bool: ...

    def above_chance(self, truth: Columns, clean: Columns) -> Check:
        y, predicted = (each["labels"][truth["known"]] for each in (truth, clean))
        right, classes = int((y == predicted).sum()), self.classes or max(2, len(y.unique()))
        if not len(y) or not self.is_chance(right, len(y), 1 / classes):
            detail = "Nothing suggests that the labels mismatch the outputs."
            return Check("clean accuracy", "passed", detail)
        by_label = (predicted[y == label] for label in y.unique())
        regular = sum(int((each == each.mode().values).sum()) for each in by_label)
        if len(predicted.unique()) == 1:
            cause = "It gives one class for everything: check its weights, and --mean and --std."
        elif regular > 0.6 * len(y):
            cause = (
                "The labels probably are in another order than the model's outputs: give the"
                " model's classes in order with --class-names."
            )
        else:
            cause = "Check its weights, --mean and --std, --size and --class-names."
        detail = f"The model gets {right / len(y):.1%} of the clean labels right"
        return Check("clean accuracy", "failed", f"{detail}, which is about chance. {cause}")

    @staticmethod
    def harm(truth: Columns, prediction: Columns) -> Tensor:
        """The labels that count. An image on which an attack detector fires does no harm."""
        labels = prediction["labels"].where(prediction["finite"], -1)
        return labels.where(~prediction["detected"].view(-1, 1, 1), truth["labels"])

    def accuracy(self, truth: Columns, prediction: Columns) -> Tensor:
        scored = truth["known"] & prediction["seen"]
        right = self.harm(truth, prediction) == truth["labels"]
        return (right & scored).sum((1, 2)) / scored.sum((1, 2))

    def count(self, truth: Columns, clean: Columns, attacked: Columns, goal: LabelGoal) -> Counts:
        counts: Counter[str] = Counter()
        for name, prediction in ("clean_accuracy", clean), ("robust_accuracy", attacked):
            scored = truth["known"] & prediction["seen"]
            right = scored & (self.harm(truth, prediction) == truth["labels"])
            counts.update(ratio(name, right.sum(), scored.sum()))
        hits, judged = goal.hits(attacked), goal.counts & attacked["seen"]
        about = goal.at_stake if goal.keeps_rest else judged
        parts = judged & about, judged & ~about
        for figure, part in zip(GOAL_FIGURES.get(self.goal_name, ()), parts, strict=False):
            counts.update(ratio(figure, (hits & part).sum(), part.sum()) if figure else {})
        return counts

    def figures(self, counts: Counts) -> Figures:
        names = (key.removesuffix("/bottom") for key in counts if key.endswith("/bottom"))
        ratios: Figures = {
            name: counts[f"{name}/top"] / bottom
            for name in names
            if (bottom := counts[f"{name}/bottom"])
        }
        return {"clean_accuracy": 0.0, "robust_accuracy": 0.0, **ratios}

    def class_name(self, label: int) -> str:
        if not self.class_names or not 0 <= label < len(self.class_names):
            return f"class {label}"
        return self.class_names[label].partition(", ")[0]  # of `tabby, tabby cat, n02123045`
