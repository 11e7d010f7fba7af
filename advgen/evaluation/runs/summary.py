"""The figures of a run, pooled from the results of its shards."""

import math
import statistics
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor

from advgen.evaluation.attacks.attack import Attack
from advgen.evaluation.attacks.threat_model import is_minimal
from advgen.evaluation.checks import Check, worst_of
from advgen.evaluation.data import Data
from advgen.evaluation.runs.curves import against_eps, against_passes
from advgen.evaluation.runs.folder import FORMAT
from advgen.evaluation.runs.perturbation import Perturbation
from advgen.evaluation.runs.shard_result import EXAMPLES, ShardResult
from advgen.evaluation.runs.store import Store
from advgen.evaluation.tasks.base import SUCCESS_SHARE, Example, Figures
from advgen.evaluation.verify.observer import Observer
from advgen.ontology.spec import Spec
from advgen.synthesizer.explaining import composition
from advgen.synthesizer.filling import PHYSICAL, filled_in
from advgen.synthesizer.plan import Lane


@dataclass(repr=False)
class Summary:
    """Accuracies are fractions. The task says of what: images, or labelled pixels."""

    stated: Spec
    observer: Observer
    seed: int
    attacks_run: list[Attack]
    data: Data
    store: Store  # it holds the adversarial images
    checks: list[Check]
    notes: list[str]
    setup: dict[str, Any]  # what it takes to repeat the run
    bounds: list[float]  # of the sweep
    follow_up: Attack | None = None  # what took the survivors of a chosen attack, if anything did
    perturbation: Perturbation | None = None  # under a shared scope
    fit_queries: Tensor | None = None  # for each image that it was fitted on
    fit_passes: Tensor | None = None
    total_passes: int = 0  # through the victim, with those for probing and verifying
    seconds: float = 0.0
    examples: list[Example] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.spec = self.observer.spec  # with all that was left open filled in
        self.task, self.class_names = self.observer.task, self.observer.task.class_names
        self.scored = torch.ones(len(self.data), dtype=torch.bool, device="cpu")
        self.inside = self.scored.clone()
        self.winners: list[str | None] = [None] * len(self.data)
        self.attacks = [each.name for each in self.attacks_run]
        self.shards: list[str] = []
        self._counts: Counter[str] = Counter()
        self._outside: Counter[str] = Counter()
        self._columns: dict[str, Tensor] = {}
        self._about: dict[str, dict[str, Any]] = {}

    def add(self, name: str, shard: ShardResult) -> None:
        index = shard.tensors["index"]
        for key, column in sorted(shard.columns().items()):
            if key not in self._columns:
                self._columns[key] = column.new_zeros(len(self.data), *column.shape[1:])
            self._columns[key][index] = column
        for number, winner in zip(index.tolist(), shard.about["winner"], strict=True):
            self.winners[number] = winner
        self._about[name] = {
            key: shard.about[key] for key in ("counts", "outside", "checks", "attacks")
        }
        self.total_passes += shard.about["passes"]
        found = [*self.examples, *shard.examples()]
        self.examples = sorted(found, key=lambda each: (-each.interest, each.index))[:EXAMPLES]

    def finish(self) -> None:
        """Pool the shards in their own order, so that the order of arrival leaves no trace."""
        self.shards = sorted(self._about)
        for about in map(self._about.pop, self.shards):
            self._counts.update(about["counts"])
            self._outside.update(about["outside"])
            self.checks = worst_of([*self.checks, *(Check(**each) for each in about["checks"])])
            self.attacks += [
                each for each in dict.fromkeys(about["attacks"]) if each not in self.attacks
            ]
        self.notes += [each.detail for each in self.checks if each.status == "remedied"]

    def column(self, name: str) -> Tensor:
        """One value for each image."""
        return self._columns[name]

    @property
    def adversarial(self) -> Tensor:
        """The worst case of every image, in the order of `x`."""
        first = self.data.x[:1]
        images = first.new_empty(len(self.data), *first.shape[1:], dtype=torch.float32)
        for index, some in self.adversarial_shards():
            images[index] = some.to(images)
        return images

    def adversarial_shards(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Indices with their adversarial images, a few at a time."""
        for tensors in (self.store.get(name).tensors for name in self.shards):
            index, shared = tensors["index"], self.perturbation
            yield index, shared.apply(self.data.x[index]) if shared else tensors["adversarial"]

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
    def counted(self) -> Tensor:
        """The images that the figures are about."""
        return self.scored & self.inside

    @property
    def is_open(self) -> Tensor:
        """Those on which the goal was not met to begin with."""
        return self.counted & (self.column("clean_met") <= SUCCESS_SHARE)

    @property
    def clean_accuracy(self) -> float:
        return self._pooled(self._counts)["clean_accuracy"]

    @property
    def robust_accuracy(self) -> float:
        return self._pooled(self._counts)["robust_accuracy"]

    @property
    def withstood(self) -> float | None:
        """The share of what the goal is about that the model withstood, if there is any such thing.

        For an untargeted goal it is `robust_accuracy`.
        """
        return self._pooled(self._counts).get("withstood")

    def _pooled(self, counts: Counter[str]) -> dict[str, Any]:
        figures = self.task.figures(counts)
        if counts["at_stake"]:
            figures["withstood"] = counts["withstood"] / counts["at_stake"]
        return figures

    def interval(self, name: str = "robust_accuracy") -> tuple[float, float]:
        """The 95% confidence interval of that or of `clean_accuracy`."""
        columns = self._counted_columns()
        return self.task.interval(columns[name].nan_to_num(), columns)

    def _counted_columns(self) -> dict[str, Tensor]:
        return {name: column[self.counted] for name, column in self._columns.items()}

    @property
    def withheld(self) -> list[str]:
        """Why the figures must not be taken as a claim of robustness; empty if they may."""
        return [each.detail for each in self.checks if each.status == "failed"]

    @property
    def success_rate(self) -> float | None:
        return float(self.success[self.is_open].float().mean()) if self.is_open.any() else None

    @property
    def metrics(self) -> Figures:
        figures = self._pooled(self._counts)
        if self.success_rate is not None:
            figures["success_rate"] = self.success_rate
        for name in sorted(self._columns.keys() & {"detected", "false_alarm", "views_met"}):
            figures[name] = float(self.column(name)[self.counted].float().mean())
        if is_minimal(self.spec):
            # Failures count as infinitely far, or giving up on hard images would look good.
            sizes = self.distance.where(self.success, math.inf)[self.is_open]
            if len(sizes) and math.isfinite(median := statistics.median(sizes.tolist())):
                figures["median_distance"] = median
        return figures

    @property
    def outside_context(self) -> Figures | None:
        return self._pooled(self._outside) if (self.scored & ~self.inside).any() else None

    @property
    def broken_by(self) -> dict[str, int]:
        """How many images each attack, or lane of a race, broke."""
        broken = (self.is_open & self.success).nonzero()[:, 0].tolist()
        return dict(Counter(self.winners[each] or "chance" for each in broken).most_common())

    @property
    def lanes(self) -> dict[str, Lane]:
        """Those of the races, by their names in `broken_by`."""
        attacks = filter(None, [*self.attacks_run, self.follow_up])
        return {each.name_of(lane): lane for each in attacks for lane in each.lanes}

    @property
    def winner(self) -> Lane | None:
        """The lane that broke the most images, of those that can run by themselves."""
        winners = Counter(self.winners[each] for each in self.is_open.nonzero()[:, 0].tolist())
        ranked = (
            self.lanes.get(name or "") for name in [*self.broken_by, *dict(winners.most_common())]
        )
        return next((lane for lane in ranked if lane and not lane.resumes), None)

    @property
    def curves(self) -> dict[str, Any]:
        """The share of the goal that is withstood, against eps and against passes."""
        if self.perturbation or self.withstood is None:
            return {}
        columns = self._counted_columns()
        curves = {"eps": against_eps(self.spec, columns, self.bounds)}
        if not self.task.is_graded:  # else an image does not fall at any one moment
            curves["passes"] = against_passes(self.spec, columns)
        return {name: curve for name, curve in curves.items() if curve}

    @property
    def source(self) -> str | None:
        """Of the first generated attack."""
        return next((each.source for each in self.attacks_run if each.source), None)

    def _per_image(self) -> dict[str, list[Any]]:
        columns = self._columns | {"scored": self.scored, "in_context": self.inside}
        images = {name: _without_nan(column.tolist()) for name, column in columns.items()}
        flags = self.scored, self.column("clean_met") <= SUCCESS_SHARE, ~self.success
        statuses = "fitted on", "met when clean", "broken", "no start", "withstood"
        firsts = (
            torch.stack([*flags, self.column("has_start"), self.scored & False]).byte().argmin(0)
        )
        images |= {"status": [statuses[each] for each in firsts.tolist()], "winner": self.winners}
        del images["has_start"]
        return images | ({"name": list(self.data.names)} if self.data.names else {})

    def to_dict(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "spec": self.spec.to_dict(),
            "filled": filled_in(self.stated, self.spec),
            "attacks": self.attacks,
            "seed": self.seed,
            **({"simulated": True} if PHYSICAL in self.spec else {}),
            "images": int(self.counted.sum()),
            **self.metrics,
            "intervals": {
                name: self.interval(name) for name in ("clean_accuracy", "robust_accuracy")
            },
            "withheld": self.withheld,
            "checks": [asdict(each) for each in self.checks],
            "outside_context": self.outside_context,
            "broken_by": self.broken_by,
            "lanes": {name: composition(lane.plan) for name, lane in self.lanes.items()},
            "curves": self.curves,
            "attack_passes": int(self.passes.sum()),
            "total_passes": self.total_passes,
            "seconds": round(self.seconds, 3),
            "notes": self.notes,
            "setup": self.setup,
            "class_names": self.class_names and list(self.class_names),
            "per_image": self._per_image(),
        }


def _without_nan(values: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(values, list):
        return [_without_nan(each) for each in values]
    return None if values != values else values
