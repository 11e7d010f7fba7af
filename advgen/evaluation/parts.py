"""What is kept of a finished shard: small enough to hold, and whole enough to resume from."""

import json
import zlib
from dataclasses import asdict, dataclass, field
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from advgen.evaluation.goals import SUCCESS_SHARE, labelled
from advgen.evaluation.metrics import Tally
from advgen.evaluation.pictures import Example, examples_of
from advgen.evaluation.scoring import Shard
from advgen.evaluation.subject import DETECTED, NO_LABEL, UNSEEN
from advgen.ontology.spec import Spec
from advgen.synthesizer.filling import DETECTOR, PHYSICAL

EXAMPLES = 6


@dataclass
class Part:
    """Tensors, and plain data about them. As bytes it is one safetensors file."""

    tensors: dict[str, Tensor]
    about: dict[str, Any] = field(default_factory=dict)

    def to_bytes(self) -> bytes:
        text = bytearray(json.dumps(self.about).encode())
        tensors = {name: each.cpu().contiguous().clone() for name, each in self.tensors.items()}
        return safetensors.torch.save(
            tensors | {"about": torch.frombuffer(text, dtype=torch.uint8)}
        )

    @classmethod
    def from_bytes(cls, content: bytes) -> "Part":
        tensors = safetensors.torch.load(content)
        return cls(tensors, json.loads(tensors.pop("about").numpy().tobytes()))

    def columns(self) -> dict[str, Tensor]:
        """One value for each image."""
        return {
            name: column.clone()
            for name, column in self.tensors.items()
            if name != "adversarial" and "." not in name
        }

    def examples(self) -> list[Example]:
        return [
            Example(**self._group(f"example{number}."), **about)
            for number, about in enumerate(self.about["examples"])
        ]

    def _group(self, prefix: str) -> dict[str, Any]:
        found = self.tensors.items()
        return {
            name[len(prefix) :]: each.clone() for name, each in found if name.startswith(prefix)
        }


def part_of(
    spec: Spec, shard: Shard, draws: list[tuple[Tensor, Tensor]], scored: Tensor, inside: Tensor
) -> Part:
    """`draws` are clean and attacked predictions: several for a random model or camera."""
    tallies = {"tally": Tally(spec), "outside": Tally(spec)}
    for clean, attacked in draws:
        for tally, side in zip(tallies.values(), (inside, ~inside), strict=True):
            if (scored & side).any():
                tally.add(shard.y, clean, attacked, shard.goal, scored & side)
    tensors, examples = _columns(spec, shard, draws), []
    if "scope.individual" in spec:
        tensors["adversarial"] = shard.adversarial
    for number, example in enumerate(examples_of(shard, scored & inside, EXAMPLES)):
        fields = vars(example).items()
        tensors |= {f"example{number}.{k}": v for k, v in fields if isinstance(v, Tensor)}
        examples.append({"interest": example.interest, "index": example.index})
    about: dict[str, Any] = {name: tally.to_plain() for name, tally in tallies.items()}
    about |= {"winner": shard.winner, "attacks": shard.attacks, "examples": examples}
    return Part(tensors, about | {"checks": [asdict(each) for each in shard.checks]})


def _columns(spec: Spec, shard: Shard, draws: list[tuple[Tensor, Tensor]]) -> dict[str, Tensor]:
    counts = labelled(spec, shard.y)

    def accuracy(labels: Tensor) -> Tensor:
        seen, harmless = counts & (labels != UNSEEN), (labels == shard.y) | (labels == DETECTED)
        return (harmless & seen).sum((1, 2)) / seen.sum((1, 2))

    before = [clean for clean, _ in draws]
    after = [each.where(each != NO_LABEL, clean) for clean, each in draws]  # NaN proves nothing
    met = torch.stack([shard.goal.share_met(each) for each in after])
    views_met = (met > SUCCESS_SHARE).float().mean(0)
    images = (image.contiguous().numpy().data for image in shard.x.cpu())
    columns = {
        "index": shard.index,
        "checksum": shard.index.new_tensor([*map(zlib.crc32, images)]),
        "clean_accuracy": torch.stack([*map(accuracy, before)]).mean(0),
        "robust_accuracy": torch.stack([*map(accuracy, after)]).mean(0),
        "clean_met": shard.goal.share_met(shard.unattacked).float(),
        "met": met.mean(0).float(),
        "success": views_met > 0.5,
        "has_start": shard.has_start,
        "distance": shard.size,
        "queries": shard.queries,
        "passes": shard.passes,
        "after": shard.after,
    }
    if "task.classification" in spec:
        labels = {"label": shard.y, "clean": shard.clean, "attacked": shard.attacked}
        columns |= {name: each.flatten() for name, each in labels.items()}
    else:
        columns["pixels"] = counts.sum((1, 2))
    if DETECTOR in spec:
        columns["false_alarm"] = shard.unattacked[:, 0, 0] == DETECTED
    return columns | ({"views_met": views_met} if PHYSICAL in spec else {})
