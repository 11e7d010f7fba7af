"""What an evaluation found."""

import math
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from advgen.evaluation.adversaries import Adversary
from advgen.evaluation.data import Data
from advgen.evaluation.goals import SUCCESS_SHARE, labelled
from advgen.evaluation.metrics import Figures, Tally
from advgen.evaluation.perturbation import Perturbation
from advgen.evaluation.pictures import Example, examples_of
from advgen.evaluation.run_folder import save_run
from advgen.evaluation.scoring import Shard
from advgen.evaluation.subject import DETECTED, UNSEEN
from advgen.ontology.spec import Spec
from advgen.synthesizer.filling import DETECTOR, PHYSICAL, filled_in

FORMAT = 1
EXAMPLES = 4


@dataclass(repr=False)
class Evaluation:
    """Accuracies are fractions: of images for a classifier, of labelled pixels for a segmenter."""

    stated: Spec
    spec: Spec  # with all that was left open filled in
    seed: int
    adversaries: list[Adversary]
    data: Data
    notes: list[str]
    class_names: Sequence[str] | None = None
    perturbation: Perturbation | None = None  # under a shared scope
    fit_queries: Tensor | None = None  # for each image that it was fitted on
    fit_passes: Tensor | None = None
    total_passes: int = 0  # through the victim, with those for probing and verifying
    seconds: float = 0.0
    examples: list[Example] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.scored = torch.ones(len(self.data), dtype=torch.bool, device="cpu")
        self.inside = self.scored.clone()
        self._tally, self._outside = Tally(self.spec), Tally(self.spec)
        self._columns: dict[str, list[Tensor]] = defaultdict(list)

    def add(self, shard: Shard, draws: list[tuple[Tensor, Tensor]]) -> None:
        """A finished shard, with its clean and attacked predictions: several for a random model."""
        scored, inside = self.scored[shard.index], self.inside[shard.index]
        for clean, attacked in draws:
            self._tally.add(shard.y, clean, attacked, shard.goal, scored & inside)
            self._outside.add(shard.y, clean, attacked, shard.goal, scored & ~inside)
        counts = labelled(self.spec, shard.y)

        def accuracy(labels: Tensor) -> Tensor:
            seen, harmless = counts & (labels != UNSEEN), (labels == shard.y) | (labels == DETECTED)
            return (harmless & seen).sum((1, 2)) / seen.sum((1, 2))

        before, after = zip(*draws, strict=True)
        columns = {
            "clean_accuracy": torch.stack([*map(accuracy, before)]).mean(0),
            "robust_accuracy": torch.stack([*map(accuracy, after)]).mean(0),
            "clean_met": shard.goal.share_met(shard.unattacked) > SUCCESS_SHARE,
            "success": torch.stack([shard.goal.share_met(a) > SUCCESS_SHARE for a in after])
            .float()
            .mean(0)
            > 0.5,
            "distance": shard.size,
            "winner": shard.winner,
            "queries": shard.queries,
            "passes": shard.passes,
        }
        if "task.classification" in self.spec:
            labels = {"label": shard.y, "clean": shard.clean, "attacked": shard.attacked}
            columns |= {name: each.flatten() for name, each in labels.items()}
        if DETECTOR in self.spec:
            columns["false_alarm"] = shard.unattacked[:, 0, 0] == DETECTED
        if PHYSICAL in self.spec:
            met = torch.stack([shard.goal.share_met(each) > SUCCESS_SHARE for each in after])
            columns["views_met"] = met.float().mean(0)
        if not self.perturbation:
            columns["adversarial"] = shard.adversarial
        for name, column in columns.items():
            self._columns[name].append(column)
        found = [*self.examples, *examples_of(shard, scored & inside, EXAMPLES)]
        self.examples = sorted(found, key=lambda example: -example.interest)[:EXAMPLES]

    def column(self, name: str) -> Tensor:
        """One value for each image."""
        parts = self._columns[name]
        parts[:] = [torch.cat(parts)] if len(parts) > 1 else parts
        return parts[0]

    @property
    def adversarial(self) -> Tensor:
        """The worst case of every image, in the order of `x`."""
        if self.perturbation:
            return self.perturbation.apply(self.data.x[:])
        return self.column("adversarial")

    @property
    def success(self) -> Tensor:
        """Whether the goal is met on each adversarial image."""
        return self.column("success")

    @property
    def distance(self) -> Tensor:
        return self.column("distance")

    @property
    def queries(self) -> Tensor:
        """The attacks' forward passes for each image; under a shared scope, each fitted one."""
        return self.column("queries") if self.fit_queries is None else self.fit_queries

    @property
    def passes(self) -> Tensor:
        """The same, with the backward passes."""
        return self.column("passes") if self.fit_passes is None else self.fit_passes

    @property
    def clean_accuracy(self) -> float:
        return self._tally.clean.accuracy()

    @property
    def robust_accuracy(self) -> float:
        return self._tally.attacked.accuracy()

    @property
    def success_rate(self) -> float | None:
        """Among the scored images on which the goal was not met to begin with."""
        is_open = self.scored & self.inside & ~self.column("clean_met")
        return float(self.success[is_open].float().mean()) if is_open.any() else None

    @property
    def metrics(self) -> Figures:
        figures = self._tally.figures()
        if self.success_rate is not None:
            figures["success_rate"] = self.success_rate
        for name in sorted(self._columns.keys() & {"false_alarm", "views_met"}):
            figures[name] = float(self.column(name)[self.scored & self.inside].float().mean())
        if any(self.spec.values(each).get("eps") == "min" for each in self.spec.options):
            # Failures count as infinitely far, or giving up on hard images would look good.
            sizes = self.distance.where(self.success, math.inf)[
                self.scored & ~self.column("clean_met")
            ]
            if len(sizes) and sizes.median().isfinite():
                figures["median_distance"] = float(sizes.median())
        return figures

    @property
    def outside_context(self) -> Figures | None:
        return self._outside.figures() if (self.scored & ~self.inside).any() else None

    @property
    def source(self) -> str | None:
        """Of the first generated attack."""
        return next((each.source for each in self.adversaries if each.source), None)

    def to_dict(self) -> dict[str, Any]:
        names = [each.name for each in self.adversaries]
        columns = {name: self.column(name) for name in self._columns if name != "adversarial"}
        columns |= {"scored": self.scored, "in_context": self.inside}
        images = {
            name: [None if v != v else v for v in each.tolist()] for name, each in columns.items()
        }
        images["winner"] = [
            names[each] if each >= 0 else None for each in columns["winner"].tolist()
        ]
        return {
            "format": FORMAT,
            "spec": self.spec.to_dict(),
            "filled": filled_in(self.stated, self.spec),
            "attacks": names,
            "seed": self.seed,
            **({"simulated": True} if PHYSICAL in self.spec else {}),
            "images": int((self.scored & self.inside).sum()),
            **self.metrics,
            "outside_context": self.outside_context,
            "attack_passes": int(self.passes.sum()),
            "total_passes": self.total_passes,
            "seconds": round(self.seconds, 3),
            "notes": self.notes,
            "per_image": images | ({"name": list(self.data.names)} if self.data.names else {}),
        }

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write the run folder, which must be new or empty."""
        return save_run(self, Path(folder))

    def __repr__(self) -> str:
        clean_accuracy, robust_accuracy = self.clean_accuracy, self.robust_accuracy
        return f"Evaluation({clean_accuracy=:.4f}, {robust_accuracy=:.4f})"
