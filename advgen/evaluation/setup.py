"""What it takes to repeat a run, and to know whether two runs have the same inputs."""

import hashlib
import json
import platform
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import torch

from advgen.evaluation.adversaries import Adversary
from advgen.evaluation.data import Data
from advgen.evaluation.errors import InputError
from advgen.evaluation.loading.fingerprints import data_fingerprint, model_fingerprint
from advgen.ontology.spec import Spec


def describe(
    attacks: list[Any], shard_size: int, device: torch.device, command: Sequence[str] | None
) -> dict[str, Any]:
    """An attack is a name, or None for the default."""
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
    adversaries: list[Adversary],
    networks: list[Any],
    data: Data,
    fit: Data | None,
    settings: Any,
) -> dict[str, Any]:
    """Of all that the result depends on. The victim is the first network."""
    # A shared attack's source tells how many processes there are, which may change.
    sources = [each.source for each in adversaries if not each.provides("shared")]
    return {
        "spec": _digest(spec.to_dict()),
        "model or its weights": model_fingerprint(networks[0]),
        "surrogates or detectors": [model_fingerprint(each) for each in networks[1:]],
        "data": data_fingerprint(data),
        "data to fit on": fit and data_fingerprint(fit),
        "seed or other options": _digest(settings),
        "generated attack": _digest(sources),
    }


def require_same(inputs: dict[str, Any], others: dict[str, Any], subject: str) -> None:
    if changed := [name for name in inputs if inputs[name] != others.get(name)]:
        raise InputError(f"{subject} other inputs: the {' and the '.join(changed)} changed")


def _digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()
