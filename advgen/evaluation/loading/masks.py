"""Segmentation masks: which belongs to which image, and what its pixels mean."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps
from torch import Tensor

from advgen.evaluation.errors import InputError
from advgen.evaluation.loading import cityscapes
from advgen.evaluation.loading.classes import match_classes
from advgen.evaluation.loading.columns import OnDemand
from advgen.evaluation.loading.common import read_text, some
from advgen.evaluation.loading.images import File, header, opened
from advgen.evaluation.loading.listing import list_images
from advgen.ontology.spelling import fold

VOID = 255
VOID_NAMES = {"void", "ignore", "unlabelled", "unlabeled"}
# What may follow the name of the image in that of its mask, the most telling first.
ENDINGS = (
    *(f"_gt{set_}_{kind}" for set_ in ("Fine", "Coarse") for kind in ("labelTrainIds", "labelIds")),
    *("", "_mask", "-mask", "_label", "_labels", "_seg", "_segmentation", "_gt", "_L"),
    *("_gtFine_color", "_gtCoarse_color"),
)
MASK_IDS: dict[str, Mapping[int, int] | None] = {
    "plain": None,
    "binary": {0: 0, 1: 1, 255: 1},
    "from-one": {0: VOID, VOID: VOID} | {each: each - 1 for each in range(1, VOID)},
    "cityscapes": dict.fromkeys([*range(cityscapes.LABEL_IDS), VOID], VOID)
    | {label: index for index, (label, _) in enumerate(cityscapes.CLASSES.values())},
}


@dataclass(frozen=True)
class Legend:
    palette: Mapping[int, int] | None  # from 0xRRGGBB
    ids: str | None  # None leaves it to the name of each file

    def read(self, path: Path, size: Sequence[int] | None = None) -> Tensor:
        with opened(path) as file:
            if file.format in ("JPEG", "MPO"):
                raise InputError(f"the mask {path} is a JPEG, whose compression changes labels")
            mask = ImageOps.exif_transpose(file)
        if size:
            mask = mask.resize((size[1], size[0]), Image.Resampling.NEAREST)
        palette = self.palette
        if palette is None and re.search("_gt(Fine|Coarse)_color$", path.stem):
            palette = read_palette("cityscapes", None)
        if palette is not None:
            colours = numpy.asarray(mask.convert("RGB"), numpy.int64) @ [2**16, 2**8, 1]
            return _mapped(colours, palette, path, "the colour #{:06x}, which the palette lacks")
        values = _indices(mask, path)
        ids = self.ids or ("cityscapes" if _has_label_ids(path.name) else "plain")
        if table := MASK_IDS[ids]:
            return _mapped(values, table, path, f"the value {{}}, which is no {ids} id")
        return torch.from_numpy(values)


def _has_label_ids(name: str) -> bool:
    return bool(re.search(r"_gt(Fine|Coarse)_labelIds\.\w+$", name))


def _indices(mask: Image.Image, path: Path) -> NDArray[numpy.int64]:
    values = numpy.atleast_3d(numpy.asarray(mask))
    if mask.mode == "F" and (values != values.round()).any():
        raise InputError(f"the mask {path} holds fractions, not class indices")
    if values.shape[2] >= 3 and (values[..., 1:3] != values[..., :1]).any():
        raise InputError(
            f"the mask {path} is in colour, and colours do not say which class is which: give"
            " --palette (cityscapes, voc or a file), or use grey or palette masks of class indices"
        )
    return (values[..., 0] != 0 if mask.mode == "1" else values[..., 0]).astype(numpy.int64)


def _mapped(values: NDArray[Any], table: Mapping[int, int], path: Path, unknown: str) -> Tensor:
    distinct, places = numpy.unique(values, return_inverse=True)
    if strangers := [each for each in distinct.tolist() if each not in table]:
        raise InputError(f"the mask {path} has {unknown.format(strangers[0])}")
    labels = numpy.array([table[each] for each in distinct.tolist()], numpy.int64)
    return torch.from_numpy(labels[places].reshape(values.shape))


def read_palette(source: File, class_names: Sequence[str] | None) -> dict[int, int]:
    """`cityscapes`, `voc`, or a file with `R G B` and perhaps a name on each line."""
    if source == "cityscapes":
        scored = {colour: index for index, (_, colour) in enumerate(cityscapes.CLASSES.values())}
        return dict.fromkeys(cityscapes.UNSCORED_COLOURS, VOID) | scored
    if source == "voc":
        return {_voc_colour(index): index for index in [*range(21), VOID]}
    names: dict[int, str] = {}
    for number, line in enumerate(read_text(Path(source)).split("\n"), 1):
        match = re.fullmatch(
            r"(\d{1,3})[\s,;]+(\d{1,3})[\s,;]+(\d{1,3})\b[\s,;]*(.*)", line.strip()
        )
        if match and max(channels := [int(each) for each in match.groups()[:3]]) < 256:
            if (colour := int.from_bytes(channels)) in names:
                raise InputError(f"line {number} of {source} repeats a colour")
            names[colour] = match[4]
        elif line.strip():
            raise InputError(f"line {number} of {source} is not `R G B` or `R G B name`")
    void = VOID_NAMES - set(map(fold, class_names or ()))
    named = {colour: name for colour, name in names.items() if fold(name) not in void}
    palette = {colour: index for index, colour in enumerate(named)}
    if class_names and all(named.values()):
        indices = match_classes(named.values(), class_names)[0]
        palette = {colour: indices[name] for colour, name in named.items()}
    return dict.fromkeys(names, VOID) | palette


def _voc_colour(index: int) -> int:
    """The bits of the index are dealt to red, green and blue in turn, from their top bit down."""
    return sum((index >> bit & 1) << (23 - 8 * (bit % 3) - bit // 3) for bit in range(8))


def load_masks(
    images: Path,
    names: Sequence[str],
    folder: Path,
    size: Sequence[int],
    palette: Mapping[int, int] | None,
    ids: str | None,
) -> tuple[OnDemand, list[str]]:
    """The mask of each named image, and notes."""
    if ids is not None and ids not in MASK_IDS:
        raise InputError(f"--mask-ids is one of {', '.join(MASK_IDS)}, not {ids!r}")
    if ids and palette is not None:
        raise InputError("a palette gives the classes itself, so it does not go with --mask-ids")
    paired, notes = _pair(names, folder)
    for name, mask in zip(names, paired, strict=True):
        _require_same_view(images / name, folder / mask)
    legend = Legend(palette, ids)
    if ids is None and palette is None:
        if any(map(_has_label_ids, paired)):
            notes.append("Cityscapes label ids were mapped to its 19 training ids.")
        elif _is_black_and_white(legend, folder, paired):
            legend = replace(legend, ids="binary")
            notes.append("The masks hold only 0 and 255, so 255 was read as class 1, not as void.")
    return OnDemand(len(paired), lambda number: legend.read(folder / paired[number], size)), notes


def _is_black_and_white(legend: Legend, folder: Path, masks: Sequence[str]) -> bool:
    seen: set[int] = set()
    for mask in masks:
        seen.update(legend.read(folder / mask).unique().tolist())
        if seen - {0, 255}:
            return False
    return 255 in seen and not any("_gtFine_" in mask or "_gtCoarse_" in mask for mask in masks)


def _pair(names: Sequence[str], folder: Path) -> tuple[list[str], list[str]]:
    masks, notes = list_images(folder)
    by_stem, by_path = defaultdict(list), defaultdict(list)
    for mask in masks:
        by_path[path := mask.rpartition(".")[0]].append(mask)
        by_stem[path.rpartition("/")[2]].append(mask)
    owners: dict[str, str] = {}
    alone = []
    for name in names:
        path = name.rpartition(".")[0].removesuffix(cityscapes.IMAGE_ENDING)
        places = (by_path, path), (by_stem, path.rpartition("/")[2])
        options = (index.get(key + ending) for index, key in places for ending in ENDINGS)
        found = next(filter(None, options), None)
        if not found:
            alone.append(name)
        elif len(found) > 1:
            raise InputError(f"the image {name} has several masks in {folder}: {some(found)}")
        elif owners.setdefault(found[0], name) != name:
            raise InputError(f"the mask {found[0]} fits both {owners[found[0]]} and {name}")
    if alone:
        raise InputError(
            f"{len(alone)} of {len(names)} images have no mask in {folder}: {some(alone)}. A mask"
            " is named like its image, perhaps with an ending such as _mask"
        )
    used = set(map(_frame, owners))
    if spare := [mask for mask in masks if _frame(mask) not in used]:
        notes.append(f"{len(spare)} masks belong to no image and were not scored: {some(spare)}.")
    return list(owners), notes


def _frame(mask: str) -> str:
    """Cityscapes has several files for each frame."""
    return re.sub(r"_gt(Fine|Coarse)_\w+\.\w+$", "", mask)


def _require_same_view(image: Path, mask: Path) -> None:
    (_, height, width), (_, mask_height, mask_width) = header(image), header(mask)
    if abs(height * mask_width / (width * mask_height) - 1) > 0.02:
        raise InputError(
            f"the mask {mask} is {mask_height}x{mask_width}, but its image is {height}x{width}"
            " when upright, so they do not show the same view"
        )
