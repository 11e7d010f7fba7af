"""What it takes to repeat a run, and to know whether two runs have the same inputs."""

import hashlib
import json
import math
import platform
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor

from advgen.evaluation.attacks.attack import Attack
from advgen.evaluation.data import Data
from advgen.evaluation.loading.fingerprints import data_fingerprint, model_fingerprint
from advgen.evaluation.verify.state import frozen
from advgen.ontology.spec import Spec

MODEL = "model or its weights"
RECORDED_VALUES = 512
DRAWS = 8  # of a random model
SAME_DEVICE, OTHER_DEVICE = 1e-4, 1e-2  # how far outputs may differ, as a share of their range


def describe(
    attacks: Sequence[Any], shard_size: int, device: torch.device, command: Sequence[str] | None
) -> dict[str, Any]:
    """An attack is a name, a callable, or None for the default."""
    is_gpu = device.type == "cuda"
    return {
        "command": command and list(command),
        "attacks": [getattr(a, "__name__", "callable") if callable(a) else a for a in attacks],
        "shard_size": shard_size,
        "versions": {
            "advgen": version("advgen"),
            "torch": str(torch.__version__),
            "python": platform.python_version(),
            "device": torch.cuda.get_device_name(device) if is_gpu else platform.machine() + " CPU",
            "threads": torch.get_num_threads(),
        },
    }


def digests(
    spec: Spec,
    attacks: list[Attack],
    networks: list[Any],
    data: Data,
    fit: Data | None,
    settings: Any,
) -> dict[str, Any]:
    """Of all that the result depends on. The victim is the first network."""
    # A shared attack's source tells how many processes there are, which may change.
    sources = [each.source for each in attacks if not each.provides("shared")]
    return {
        "spec": _digest(spec.to_dict()),
        MODEL: model_fingerprint(networks[0]),
        "surrogates or detectors": [model_fingerprint(each) for each in networks[1:]],
        "data": data_fingerprint(data),
        "data to fit on": fit and data_fingerprint(fit),
        "seed or other options": _digest(settings),
        "generated attack": _digest(sources),
    }


def behaviour_of(call: Callable[[Tensor], Tensor], images: Tensor, is_random: bool) -> Any:
    """Some outputs of a network. Its weights do not tell what its `forward` does with them."""
    with frozen(0):
        outputs = [call(images).double().flatten() for _ in range(DRAWS if is_random else 1)]
        chosen = torch.randperm(len(outputs[0]), device="cpu")[:RECORDED_VALUES]
    values = torch.stack(outputs)[:, chosen].nan_to_num(0, 0, 0)
    noise = float(values.var(0).mean().sqrt()) if is_random else 0.0
    return {"outputs": values.mean(0).tolist(), "noise": noise}


def changed_inputs(now: dict[str, Any], before: dict[str, Any]) -> str | None:
    """In words, what differs between the provenance of two runs."""
    inputs = before.get("inputs", {})
    changed = [name for name, each in now["inputs"].items() if each != inputs.get(name)]
    is_same_device = now["versions"]["device"] == before.get("versions", {}).get("device")
    tolerance = SAME_DEVICE if is_same_device else OTHER_DEVICE
    for name, record in now["behaviour"].items() if not changed else ():
        if not _behaves_alike(record, before.get("behaviour", {}).get(name), tolerance):
            changed.append(f"behaviour of the {name}")
    return f"the {' and the '.join(changed)} changed" if changed else None


def _behaves_alike(now: dict[str, Any], before: dict[str, Any] | None, tolerance: float) -> bool:
    if before is None or len(now["outputs"]) != len(before["outputs"]):
        return False
    outputs = now["outputs"]
    error = math.dist(outputs, before["outputs"]) / math.sqrt(len(outputs))
    scale = (max(outputs) - min(outputs)) or abs(outputs[0])
    return error <= tolerance * scale + 2 * max(now["noise"], before["noise"])


def _digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()
