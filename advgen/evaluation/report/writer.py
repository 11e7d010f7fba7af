"""Writing the files of a run folder."""

import json
from pathlib import Path

import yaml

from advgen.evaluation.pictures import as_png
from advgen.evaluation.report.gallery import contact_sheet, patch_of
from advgen.evaluation.report.html import render_report
from advgen.evaluation.report.table import per_image_csv
from advgen.evaluation.runs.folder import PATCH, PATCHES, PERTURBATION, PICTURE, REPORT, RESULTS
from advgen.evaluation.runs.store import write_whole
from advgen.evaluation.runs.summary import Summary
from advgen.synthesizer.constraints import is_printed
from advgen.synthesizer.source.rendering import render

PICTURED = 4
WINNER = "winner.py"


def write_files(result: Summary, folder: Path) -> None:
    """All but the shards. The results come last, and so mark the run as finished."""
    content, texts = result.to_dict(), _texts(result)
    files: dict[str, str | bytes] = {**texts}
    if result.perturbation:
        files[PERTURBATION] = result.perturbation.to_bytes()
    files[PICTURE] = as_png(contact_sheet(result.task, result.examples[:PICTURED]))
    files["images.csv"] = per_image_csv(content)
    files[REPORT] = render_report(result, content, texts)
    if (winner := result.winner) is not None:
        files[WINNER] = render(winner.plan)
    for name, each in files.items():
        write_whole(folder / name, each)
    if is_printed(result.spec):
        _write_patches(result, folder)
    write_whole(folder / RESULTS, json.dumps(content, indent=1, allow_nan=False) + "\n")


def _texts(result: Summary) -> dict[str, str]:
    """The spec and the sources that repeat the run."""
    spec, attacks = result.spec, result.attacks_run
    if len(attacks) == 1 and attacks[0].plan:
        spec = spec.model_copy(
            update={"attack": result.setup["attacks"][0] or result.stated.attack}
        )
    sources = [each.source for each in [*attacks, result.follow_up] if each and each.source]
    texts = {"spec.yaml": yaml.safe_dump(spec.to_dict(), sort_keys=False, allow_unicode=True)}
    return texts | {f"attack{f'_{n}' * (n > 1)}.py": each for n, each in enumerate(sources, 1)}


def _write_patches(result: Summary, folder: Path) -> None:
    for index, images in result.adversarial_shards():
        if result.perturbation:
            write_whole(folder / PATCH, as_png(patch_of(result.spec, images[0])))
            return
        for number, image in zip(index.tolist(), images, strict=True):
            write_whole(folder / PATCHES / f"{number}.png", as_png(patch_of(result.spec, image)))
