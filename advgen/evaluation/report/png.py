"""Adversarial images as 8-bit files. Rounding can undo an attack, so each is checked as stored."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from advgen.evaluation.attacks.shard import Shard, open_shard
from advgen.evaluation.data import Data
from advgen.evaluation.errors import InputError
from advgen.evaluation.pictures import as_png
from advgen.evaluation.report.table import as_csv
from advgen.evaluation.runs.folder import require_unused
from advgen.evaluation.runs.perturbation import Perturbation
from advgen.evaluation.runs.store import write_whole
from advgen.evaluation.runs.summary import Summary
from advgen.evaluation.tasks.base import SUCCESS_SHARE
from advgen.evaluation.verify.constraints import admissible_size
from advgen.evaluation.verify.observer import Observer
from advgen.evaluation.verify.state import frozen
from advgen.ontology.spec import Spec
from advgen.synthesizer.filling import ATTENTION, LP, PHYSICAL
from advgen.synthesizer.plan import read_spec

DITHERINGS = 12


@dataclass
class Saved:
    index: int
    file: str | None  # None if no 8-bit image was found inside the budget
    success: bool
    distance: float | None


def require_storable(spec: Spec, channels: int) -> None:
    if channels > 4:
        raise InputError(f"a PNG holds up to 4 channels, not {channels}")
    if PHYSICAL in spec:
        raise InputError("a physical attack is stored as its printable patch, not as photos")
    if spec.values(ATTENTION).get("measure", "ssim") != "ssim":
        raise InputError(
            "a rounded image is no exact warp or recolouring, so it cannot be verified"
        )


def write_png(result: Summary, folder: Path) -> list[Saved]:
    observer, saved = result.observer, []
    require_storable(result.spec, len(result.data.x[0]))
    with frozen(result.seed, observer.victim.model, *observer.detectors):
        for index, adversarial in result.adversarial_shards():
            shard = open_shard(observer, result.data, index)
            may_search = result.success[index] & (result.perturbation is None)
            found = _rounded(observer, shard, adversarial.to(shard.x), may_search)
            for number, levels, met, size in zip(index.tolist(), *found, strict=True):
                name = None if size.isnan() else f"{number:06}.png"
                distance = float(size) if name else None
                if name:
                    write_whole(folder / name, _encoded(levels))
                saved.append(Saved(number, name, bool(met > SUCCESS_SHARE), distance))
    saved.sort(key=lambda each: each.index)
    rows = [asdict(each) for each in saved]
    write_whole(folder / "files.csv", as_csv({key: [row[key] for row in rows] for key in rows[0]}))
    return saved


def write_perturbed(perturbation: Perturbation, data: Data, folder: Path) -> list[Path]:
    """Each image under its own name, with the change rounded as near as the budget allows."""
    require_unused(folder)
    spec, files = read_spec(perturbation.spec), []
    require_storable(spec, perturbation.image_shape[0])
    for index in data.shards():
        for number, x in zip(index.tolist(), data.images(index).split(1), strict=True):
            name = data.names[number] if data.names else f"{number:06}"
            with frozen(number):
                candidates = _candidates(spec, x, perturbation.apply(x))
                inside = (c for c in candidates if admissible_size(spec, x, c / 255).isfinite())
                levels = next(inside, None)
            if levels is None:
                raise InputError(f"no 8-bit image lies within the budget of {name}")
            files.append(folder / f"{name}.png")  # a.jpg and a.png stay apart
            write_whole(files[-1], _encoded(levels[0]))
    return files


def _rounded(
    observer: Observer, shard: Shard, found: Tensor, search: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """For each image the first admissible rounding, or with `search` the first that succeeds."""
    spec, x = observer.spec, shard.x
    best, met = torch.zeros_like(x, dtype=torch.uint8), torch.full_like(shard.size, -math.inf)
    size = torch.full_like(met, math.nan)
    for levels in _candidates(spec, x, found):
        rows = (size.isnan() | (search & (met <= SUCCESS_SHARE))).nonzero()[:, 0]
        if not len(rows):
            break
        sizes = admissible_size(spec, x[rows], levels[rows] / 255)
        rows, sizes = rows[~sizes.isnan()], sizes[~sizes.isnan()]
        if len(rows):
            shares = shard.goal.rows(rows).share_met(observer.attacked(levels[rows] / 255))
            better = shares > met[rows]
            rows = rows[better]
            best[rows], met[rows], size[rows] = levels[rows], shares[better], sizes[better]
    return best, met, size


def _candidates(spec: Spec, x: Tensor, found: Tensor) -> Iterator[Tensor]:
    """The nearest levels; a longer change; unbiased random roundings; then ever shorter changes."""
    stated, clean = spec.values(LP), x.double() * 255
    eps = stated["eps"] if stated.get("norm") == "linf" and stated["eps"] != "min" else 1
    slack = 1e-5 + 255 * eps * (1 + 1e-6)  # float32 holds a level only so nearly
    low, high = (clean - slack).ceil().clamp(min=0), (clean + slack).floor().clamp(max=255)
    change = found.double() * 255 - clean
    scales = [1, 1.02, 1.1, 1.5, 4, *[0] * DITHERINGS, 0.99, 0.97, 0.94, 0.9, 0.8, 0.6, 0.3, 1e-9]
    for scale in scales:
        dither = 0 if scale else (torch.rand_like(change) - 0.5) * (change != 0)
        yield (clean + (scale or 1) * change + dither).round().clamp(low, high).byte()


def _encoded(levels: Tensor) -> bytes:
    return as_png(Image.fromarray(levels.cpu().permute(1, 2, 0).squeeze(2).numpy()))
