"""A run on disk: writing it, and opening it again."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import yaml
from torch import Tensor

from advgen.evaluation.errors import InputError
from advgen.evaluation.patches import patch_of
from advgen.evaluation.perturbation import Perturbation, load_perturbation
from advgen.evaluation.pictures import as_png, draw
from advgen.evaluation.report.page import render_report
from advgen.evaluation.report.table import per_image_csv
from advgen.evaluation.store import FolderStore, write_whole
from advgen.synthesizer.constraints import is_printed

if TYPE_CHECKING:
    from advgen.evaluation.result import Evaluation

FORMAT = 1
RESULTS, REPORT, PICTURE, PARTS = "results.json", "report.html", "before_after.png", "parts"
PERTURBATION = "perturbation.safetensors"
PATCH, PATCHES = "patch.png", "patches"  # one for all images, or a folder with one for each
PICTURED = 4


def require_unused(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(
            f"{folder} is in use, and a run is never overwritten: choose another folder"
        )


def save_run(result: "Evaluation", folder: Path) -> Path:
    require_unused(folder)
    copy = FolderStore(folder / PARTS)
    for name in result.store.names():
        copy.put(name, result.store.get(name))
    write_files(result, folder)
    return folder


def write_files(result: "Evaluation", folder: Path) -> None:
    """All but the parts. The results come last, and so mark the run as finished."""
    spec, content = result.spec, result.to_dict()
    if len(result.adversaries) == 1 and result.adversaries[0].plan:
        named = result.setup["attacks"][0] or result.stated.attack
        spec = spec.model_copy(update={"attack": named})
    text = yaml.safe_dump(spec.to_dict(), sort_keys=False, allow_unicode=True)
    generated = [each.source for each in result.adversaries if each.source]
    sources = {f"attack{f'_{n}' * (n > 1)}.py": each for n, each in enumerate(generated, 1)}
    files: dict[str, str | bytes] = {"spec.yaml": text, **sources}
    if result.perturbation:
        files[PERTURBATION] = result.perturbation.to_bytes()
    files[PICTURE] = as_png(draw(result.examples[:PICTURED], result.class_names))
    files["images.csv"] = per_image_csv(content)
    files[REPORT] = render_report(result, content, {"spec.yaml": text} | sources)
    for name, each in files.items():
        write_whole(folder / name, each)
    for index, images in result.adversarial_shards() if is_printed(spec) else ():
        if result.perturbation:
            write_whole(folder / PATCH, as_png(patch_of(spec, images[0])))
            break
        for number, image in zip(index.tolist(), images, strict=True):
            write_whole(folder / PATCHES / f"{number}.png", as_png(patch_of(spec, image)))
    write_whole(folder / RESULTS, json.dumps(content, indent=1, allow_nan=False) + "\n")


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
        parts = [store.get(name).tensors for name in store.names()]
        if sum(len(part["index"]) for part in parts) != len(self.results["per_image"]["index"]):
            raise InputError(f"some files of {store.folder} are missing")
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
