"""Semantic segmentation: one class for each pixel."""

import colorsys
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy
import torch
from PIL import Image
from scipy import ndimage, stats
from torch import Tensor

from advgen.evaluation.pictures import Panel, as_picture
from advgen.evaluation.tasks.base import NUMBER, SHARE, ClassRow, Counts, Example, Figures, Model
from advgen.evaluation.tasks.class_labels import GOAL_FORMATS, ClassLabelTask, ratio
from advgen.evaluation.tasks.columns import Columns
from advgen.evaluation.tasks.label_goal import LabelGoal, among
from advgen.evaluation.tasks.outputs import prediction_in
from advgen.ontology.label_map import LabelMap
from advgen.synthesizer.filling import ATTENTION, LP, PHYSICAL

USUAL_VOID = 255


class Segmentation(ClassLabelTask):
    is_graded = True
    accuracy_name = "pixel accuracy"
    class_figure_name = "IoU"
    figure_formats = GOAL_FORMATS | {
        "clean_miou": ("clean mIoU", SHARE),
        "robust_miou": ("mIoU under attack", SHARE),
        "area_ratio": ("area of the classes, after / before", NUMBER),
        "moved_down": ("pixels moved down", NUMBER),
        "moved_right": ("pixels moved right", NUMBER),
        "boundary_ratio": ("length of boundaries, after / before", NUMBER),
    }

    @staticmethod
    def recognises(output: Any, images: Tensor) -> bool:
        return prediction_in(output, images).ndim == 4

    def moved_back(self, prediction: Columns, places: Tensor) -> Columns:
        """Each label goes to the pixel that it came from. Pixels that get none are not seen."""
        if prediction["labels"].shape[1:] != places.shape[2:]:
            return prediction
        rows, columns = places.round().long().unbind(1)
        inside = (rows >= 0) & (rows < rows.shape[1]) & (columns >= 0) & (columns < rows.shape[2])
        moved = {name: torch.full_like(each, name == "finite") for name, each in prediction.items()}
        for name, each in moved.items():
            each[inside.nonzero()[:, 0], rows[inside], columns[inside]] = prediction[name][inside]
        return Columns(moved)

    def known(self, labels: Tensor, clean: Columns) -> Tensor:
        """255 is void, unless the model has a class of that number."""
        classes = self.classes or max(len(self.class_names or ()), int(clean["labels"].max()) + 1)
        void = [self.spec.values("task.segmentation").get("void", -1)]
        return (labels >= 0) & ~among(labels, void + [USUAL_VOID] * (classes <= USUAL_VOID))

    def label_advice(self, clean: Tensor, label: int | None) -> str:
        if label is None:
            return f"the model does segmentation, so y must hold maps of {tuple(clean.shape[1:])}"
        return f"; if it marks unlabelled pixels, state `task: {{segmentation: {{void: {label}}}}}`"

    def labels_for_attack(self, truth: Columns) -> Tensor:
        return truth["labels"].where(truth["known"], -1)

    @staticmethod
    def as_target(prediction: Columns) -> LabelMap:
        return LabelMap.of(prediction["labels"][0])

    def goal(
        self, model: Model, x: Tensor, truth: Columns, clean: Columns, index: Tensor
    ) -> LabelGoal:
        goal = super().goal(model, x, truth, clean, index)
        if not goal.banned:
            return goal
        return replace(goal, picture=_filled(goal.wanted, ~goal.at_stake, goal.at_stake))

    def confusing_goal(self, model: Model, x: Tensor, clean: Tensor, counts: Tensor) -> LabelGoal:
        values = self.goal_values
        region = among(clean, values["classes"])
        wanted = _reshaped(clean, region, values.get("grow", 0), values.get("shift", (0, 0)))
        return LabelGoal(wanted, counts, torch.zeros_like(counts), wanted != clean, True)

    def is_chance(self, right: int, total: int, chance: float) -> bool:
        """Pixels are too alike to count as independent trials."""
        return right / total < min(0.35, 1.5 * chance)

    def per_image(self, truth: Columns, clean: Columns, attacked: Columns) -> dict[str, Tensor]:
        return {"pixels": truth["known"].sum((1, 2))}

    def count(self, truth: Columns, clean: Columns, attacked: Columns, goal: LabelGoal) -> Counts:
        counts = Counter(super().count(truth, clean, attacked, goal))
        for side, prediction in ("clean", clean), ("robust", attacked):
            scored = truth["known"] & prediction["seen"]
            true, predicted = truth["labels"][scored], self.harm(truth, prediction)[scored]
            sets = {"right": true[true == predicted], "true": true, "predicted": predicted}
            for name, labels in sets.items():
                sizes = enumerate(labels[labels >= 0].bincount().tolist())
                counts.update({f"{side}/{name}/{label}": size for label, size in sizes})
        counts.update(ratio("boundary_ratio", _boundary(attacked), _boundary(clean)))
        if self.goal_name == "confusing-target":
            scored = truth["known"] & attacked["seen"]
            classes = self.goal_values["classes"]
            before = among(clean["labels"], classes) & scored
            after = among(attacked["labels"], classes) & scored
            counts.update(_change_of_shape(before, after & ~attacked["detected"].view(-1, 1, 1)))
        return counts

    def figures(self, counts: Counts) -> Figures:
        figures = super().figures(counts)
        for side in "clean", "robust":
            by_class = _class_iou(counts, side)
            present = [each for each in by_class if each is not None]
            figures[f"{side}_miou"] = sum(present) / max(1, len(present))
            figures[f"{side}_iou"] = by_class
        return figures

    def interval(self, accuracies: Tensor, columns: Mapping[str, Tensor]) -> tuple[float, float]:
        """A bootstrap over images, since they were sampled and their pixels were not."""
        has_labels = columns["pixels"] > 0
        pixels = columns["pixels"][has_labels].double().numpy()
        if len(pixels) < 2:
            return 0.0, 1.0
        low, high = stats.bootstrap(
            (accuracies[has_labels].nan_to_num().numpy() * pixels, pixels),
            lambda top, bottom, axis: top.sum(axis) / bottom.sum(axis),
            paired=True,
            n_resamples=2000,
            batch=100,
            method="percentile",
            random_state=numpy.random.default_rng(0),
        ).confidence_interval
        return float(low), float(high)

    def caveats(self) -> list[str]:
        is_warp = self.spec.values(ATTENTION).get("measure") in ("flow", "rotation-translation")
        moves = (
            "Labels and targets move with the scene; pixels that leave the frame are not scored."
        )
        stays = "The Lp bound cuts the warp back, so the labels were not warped with it."
        notes = {
            moves: PHYSICAL in self.spec or (is_warp and LP not in self.spec),
            stays: is_warp and LP in self.spec,
        }
        return [note for note, applies in notes.items() if applies]

    def class_rows(self, results: Mapping[str, Any]) -> list[ClassRow]:
        pairs = enumerate(zip(results["clean_iou"], results["robust_iou"], strict=False))
        return [
            ClassRow(self.class_name(label), None, clean, attacked or 0)
            for label, (clean, attacked) in pairs
            if clean is not None
        ]

    def panels(self, example: Example, before: Panel, change: Panel, after: Panel) -> list[Panel]:
        maps = {
            "prediction before": example.clean,
            "prediction after": example.attacked,
            "target": example.goal,
        }
        return [before, change, after, *((name, coloured(m)) for name, m in maps.items() if m)]


TASK = Segmentation


def coloured(prediction: Columns) -> Image.Image:
    """One label map, which is grey where it does not count."""
    # Hues a golden angle apart keep neighbouring indices distinct.
    colours = [
        colorsys.hsv_to_rgb((0.58 + 0.382 * c) % 1, 0.65, 0.95 - 0.2 * (c % 3)) for c in range(256)
    ]
    picture = torch.tensor(colours, device="cpu")[prediction["labels"] % 256].permute(2, 0, 1)
    if "seen" in prediction:
        picture = picture.where(prediction["seen"] & ~prediction["detected"], 0.5)
    return as_picture(picture)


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


def _class_iou(counts: Counts, side: str) -> list[float | None]:
    """None for a class that no label shows, so that clean and attacked means are comparable."""
    found: list[float | None] = []
    while (true := counts.get(f"{side}/true/{len(found)}")) is not None:
        right, predicted = (
            counts.get(f"{side}/{name}/{len(found)}", 0) for name in ("right", "predicted")
        )
        found.append(right / (true + predicted - right) if true else None)
    return found


def _boundary(prediction: Columns) -> Tensor:
    """Neighbouring pixels that differ. Speckled maps have many more than real scenes do."""
    counts = prediction["seen"] & ~prediction["detected"].view(-1, 1, 1)
    maps = prediction["labels"].float().where(counts, torch.nan)
    return (maps.diff(dim=1).abs() > 0).sum() + (maps.diff(dim=2).abs() > 0).sum()


def _change_of_shape(before: Tensor, after: Tensor) -> Counts:
    def centre(profile: Tensor) -> Tensor:
        positions = torch.arange(profile.shape[1], device=profile.device)
        return (profile * positions).sum(1) / profile.sum(1)

    counts, areas = ratio("area_ratio", after.sum(), before.sum()), before.sum((1, 2))
    in_both = (areas > 0) & after.any(2).any(1)
    for name, axis in ("moved_down", 2), ("moved_right", 1):
        moved = centre(after[in_both].sum(axis)) - centre(before[in_both].sum(axis))
        counts |= ratio(name, (moved * areas[in_both]).sum(), areas[in_both].sum())
    return counts
