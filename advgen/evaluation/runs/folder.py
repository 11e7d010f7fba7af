"""The layout of a run folder, and opening a finished one."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from advgen.evaluation.errors import InputError
from advgen.evaluation.runs.perturbation import Perturbation, load_perturbation
from advgen.evaluation.runs.store import FolderStore

FORMAT = 1
RESULTS, REPORT, PICTURE, PARTS = "results.json", "report.html", "before_after.png", "parts"
PERTURBATION = "perturbation.safetensors"
PATCH, PATCHES = "patch.png", "patches"  # one for all images, or a folder with one for each


def shard_name(number: int) -> str:
    return f"shard-{number:06}"


def require_unused(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(
            f"{folder} is in use, and a run is never overwritten: choose another folder"
        )


@dataclass
class StoredRun:
    folder: Path
    results: dict[str, Any]

    @property
    def perturbation(self) -> Perturbation:
        """Of a run with a shared scope."""
        return load_perturbation(self.folder / PERTURBATION)

    @property
    def adversarial(self) -> Tensor:
        """Of a run with individual scope: the worst case of every image, in the data's order."""
        store = FolderStore(self.folder / PARTS)
        if (self.folder / PERTURBATION).exists():
            raise InputError(f"{self.folder} has a perturbation instead: apply that to the images")
        count, size = len(self.results["per_image"]["index"]), self.results["setup"]["shard_size"]
        names = [shard_name(number) for number in range(-(-count // size))]
        for name in sorted(set(names) - set(store.names())):
            raise InputError(f"{store.folder / name}.safetensors is missing")
        parts = [store.get(name).tensors for name in names]
        order = torch.cat([part["index"] for part in parts]).argsort()
        return torch.cat([part["adversarial"] for part in parts])[order]


def open_run(folder: str | os.PathLike[str]) -> StoredRun:
    """A finished run, from its folder or its results.json. Nothing in it is executed."""
    folder = Path(folder).parent if Path(folder).name == RESULTS else Path(folder)
    try:
        results = json.loads((folder / RESULTS).read_bytes())
        is_newer = results["format"] > FORMAT
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"{folder} is not a finished run: {error}") from error
    if is_newer:
        raise InputError(f"{folder} has format {results['format']}, which needs a newer advgen")
    return StoredRun(folder, results)
