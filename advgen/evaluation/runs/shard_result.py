"""What is kept of a finished shard: small enough to hold, and whole enough to resume from."""

import json
import zlib
from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from advgen.evaluation.attacks.shard import Shard
from advgen.evaluation.tasks.base import SUCCESS_SHARE, Counts, Example, Task
from advgen.evaluation.tasks.columns import Columns
from advgen.synthesizer.filling import DETECTOR, PHYSICAL

EXAMPLES = 6
Draw = tuple[Columns, Columns]  # the clean and the attacked predictions


@dataclass
class ShardResult:
    """Named tensors, and plain data about them. As bytes it is one safetensors file."""

    tensors: dict[str, Tensor]
    about: dict[str, Any] = field(default_factory=dict)

    def to_bytes(self) -> bytes:
        text = bytearray(json.dumps(self.about).encode())
        tensors = {name: each.cpu().contiguous().clone() for name, each in self.tensors.items()}
        tensors["about"] = torch.frombuffer(text, dtype=torch.uint8)
        checksum = torch.tensor([_checksum(tensors)], device="cpu")
        return safetensors.torch.save(tensors | {"crc32": checksum})

    @classmethod
    def from_bytes(cls, content: bytes) -> "ShardResult":
        tensors = safetensors.torch.load(content)
        stored = tensors.pop("crc32", None)  # optional in format 1
        if stored is not None and int(stored) != _checksum(tensors):
            raise ValueError("the checksum does not match")
        return cls(tensors, json.loads(tensors.pop("about").numpy().tobytes()))

    def columns(self) -> dict[str, Tensor]:
        """One value for each image."""
        return {
            name: column.clone()
            for name, column in self.tensors.items()
            if name != "adversarial" and "." not in name
        }

    def examples(self) -> list[Example]:
        def example(prefix: str, about: dict[str, Any]) -> Example:
            images = self._group(f"{prefix}.images")
            clean, attacked, goal = (self._group(f"{prefix}.{name}") for name in PICTURED)
            return Example(images["clean"], images["attacked"], clean, attacked, goal, **about)

        return [example(f"example{n}", each) for n, each in enumerate(self.about["examples"])]

    def _group(self, prefix: str) -> Columns:
        parts = ((*name.rpartition(".")[::2], each) for name, each in self.tensors.items())
        return Columns({name: each.clone() for group, name, each in parts if group == prefix})


PICTURED = "clean", "attacked", "goal"


def _checksum(tensors: dict[str, Tensor]) -> int:
    checksum = 0
    for name in sorted(tensors):
        checksum = zlib.crc32(name.encode(), checksum)
        checksum = zlib.crc32(tensors[name].flatten().view(torch.uint8).numpy().data, checksum)
    return checksum


def result_of(
    task: Task, shard: Shard, draws: list[Draw], scored: Tensor, inside: Tensor
) -> ShardResult:
    """A random model or camera has several draws. `inside` marks the images of the context."""
    draws = [(clean, task.without_nan(attacked, clean)) for clean, attacked in draws]
    result = ShardResult(_columns(task, shard, draws))
    if "scope.individual" in task.spec:
        result.tensors["adversarial"] = shard.adversarial
    result.about = {
        "counts": _counts(task, shard, draws, scored & inside),
        "outside": _counts(task, shard, draws, scored & ~inside),
        "winner": shard.winner,
        "attacks": shard.attacks,
        "had_follow_up": shard.had_follow_up,
        "checks": [asdict(each) for each in shard.checks],
    }
    _add_examples(result, shard, scored & inside)
    return result


def _counts(task: Task, shard: Shard, draws: list[Draw], which: Tensor) -> Counts:
    counts: Counter[str] = Counter()
    truth, goal = shard.truth.rows(which), shard.goal.rows(which)
    for clean, attacked in draws if which.any() else ():
        clean, attacked = clean.rows(which), attacked.rows(which)
        withstood, at_stake = (int(each.sum()) for each in goal.withstood(attacked))
        counts.update(task.count(truth, clean, attacked, goal))
        counts.update(withstood=withstood, at_stake=at_stake)
    return counts


def _columns(task: Task, shard: Shard, draws: list[Draw]) -> dict[str, Tensor]:
    def mean(values: list[Tensor]) -> Tensor:
        return torch.stack(values).float().nanmean(0)

    goal, after = shard.goal, [attacked for _, attacked in draws]
    met = [goal.share_met(each) for each in after]
    views_met = mean([each > SUCCESS_SHARE for each in met])
    images = (image.contiguous().numpy().data for image in shard.x.cpu())
    columns = {
        "index": shard.index,
        "checksum": shard.index.new_tensor([*map(zlib.crc32, images)]),
        "clean_accuracy": mean([task.accuracy(shard.truth, clean) for clean, _ in draws]),
        "robust_accuracy": mean([task.accuracy(shard.truth, each) for each in after]),
        "clean_met": goal.share_met(shard.unattacked).float(),
        "met": mean(met),
        "at_stake": goal.withstood(shard.unattacked)[1],
        "clean_withstood": torch.div(*goal.withstood(shard.unattacked)),
        "withstood": mean([torch.div(*goal.withstood(each)) for each in after]),
        "success": views_met > 0.5,
        "has_start": shard.has_start,
        "distance": shard.size,
        "queries": shard.queries,
        "passes": shard.passes,
        "after": shard.after,
    }
    columns |= task.per_image(shard.truth, shard.clean, shard.attacked)
    if DETECTOR in task.spec:
        columns["false_alarm"] = shard.unattacked["detected"]
        columns["detected"] = mean([each["detected"] for each in after])
    return columns | ({"views_met": views_met} if PHYSICAL in task.spec else {})


def _add_examples(result: ShardResult, shard: Shard, usable: Tensor) -> None:
    # A large object shows the effect better than a speck.
    at_stake = shard.goal.withstood(shard.clean)[1]
    interest = (shard.met - shard.goal.share_met(shard.clean)) * at_stake.sqrt()
    order = interest.argsort(descending=True, stable=True)
    groups = dict(zip(PICTURED, (shard.clean, shard.attacked, shard.goal.shown()), strict=True))
    groups["images"] = Columns(clean=shard.x, attacked=shard.adversarial)
    result.about["examples"] = []
    for number, row in enumerate(order[usable[order]][:EXAMPLES].tolist()):
        result.about["examples"] += [
            {"interest": float(interest[row]), "index": int(shard.index[row])}
        ]
        for group, columns in groups.items():
            for name, column in columns.items():
                result.tensors[f"example{number}.{group}.{name}"] = column[row].cpu().clone()
