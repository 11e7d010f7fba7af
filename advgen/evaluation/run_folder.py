"""Writing a run to disk."""

import json
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import yaml
from safetensors.torch import save_file

from advgen.evaluation.errors import InputError
from advgen.evaluation.patches import save_patch
from advgen.evaluation.pictures import draw
from advgen.synthesizer.constraints import is_printed

if TYPE_CHECKING:
    from advgen.evaluation.result import Evaluation

PICTURE = "before_after.png"
PATCH, PATCHES = "patch.png", "patches"  # one for all images, or a folder with one for each


def require_unused(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(
            f"{folder} is in use, and a run is never overwritten: choose another folder"
        )


def save_run(result: "Evaluation", folder: Path) -> Path:
    """The files are finished beside their place and then moved in, the results last."""
    require_unused(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        _write(result, Path(scratch))
        for file in sorted(Path(scratch).iterdir(), key=lambda file: file.name == "results.json"):
            file.rename(folder / file.name)
    return folder


def _write(result: "Evaluation", folder: Path) -> None:
    spec = result.spec
    generated = [each for each in result.adversaries if each.source]
    if generated and generated[0].plan and generated[0].plan.preset:
        spec = spec.model_copy(update={"attack": generated[0].name})
    texts = {
        "spec.yaml": yaml.safe_dump(spec.to_dict(), sort_keys=False, allow_unicode=True),
        "results.json": json.dumps(result.to_dict(), indent=1, allow_nan=False) + "\n",
    }
    for number, adversary in enumerate(generated, 1):
        texts["attack.py" if number == 1 else f"attack_{number}.py"] = adversary.source or ""
    for name, text in texts.items():
        (folder / name).write_text(text, encoding="utf-8", newline="\n")
    if result.perturbation:
        result.perturbation.save(folder / "perturbation.safetensors")
    else:
        images = result.adversarial.cpu().contiguous()
        save_file({"adversarial": images}, folder / "adversarial.safetensors")
    if is_printed(spec) and result.perturbation:
        save_patch(spec, result.perturbation.apply(result.data.x[:1])[0], folder / PATCH)
    elif is_printed(spec):
        for number, image in enumerate(result.adversarial):
            save_patch(spec, image, folder / PATCHES / f"{number}.png")
    draw(result.examples, result.class_names).save(folder / PICTURE)
