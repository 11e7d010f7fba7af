"""Segmentation masks: which belongs to which image, and what its pixels mean."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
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
from advgen.evaluation.loading.classes import class_indices
from advgen.evaluation.loading.columns import Assumption, Data, OnDemand
from advgen.evaluation.loading.common import option, read_text, some
from advgen.evaluation.loading.images import File, header, loses_low_byte, opened
from advgen.evaluation.loading.listing import list_images
from advgen.evaluation.loading.options import Options
from advgen.ontology.spelling import fold

VOID = -1  # never a class, whereas 255 is one in a large model
VOID_NAMES = {"void", "ignore", "unlabelled", "unlabeled"}
# What may follow the name of the image in that of its mask, the most telling first.
ENDINGS = (
    *(f"_gt{set_}_{kind}" for set_ in ("Fine", "Coarse") for kind in ("labelTrainIds", "labelIds")),
    *("", "_mask", "-mask", "_label", "_labels", "_seg", "_segmentation", "_gt", "_L"),
    *("_gtFine_color", "_gtCoarse_color"),
)
MASK_IDS: dict[str, Mapping[int, int]] = {
    "binary": {0: 0, 1: 1, 255: 1},
    "cityscapes": dict.fromkeys([*range(cityscapes.LABEL_IDS), 255], VOID)
    | {label: index for index, (label, _) in enumerate(cityscapes.CLASSES.values())},
}
# What is noted when ids are read in a way that nobody asked for, and the models that it suits.
ASSUMPTIONS = {
    "binary": Assumption(
        [2],
        "The masks hold only 0 and 255, so 255 was read as class 1",
        f"To keep the values as they are, pass {option('mask_ids', 'plain')}. To confirm this"
        " reading, pass --mask-ids binary.",
    ),
    "cityscapes": Assumption(
        [19, 20],  # some models have a last class for void
        "The Cityscapes label ids in the masks were mapped to its 19 training ids",
        f"To keep the values as they are, pass {option('mask_ids', 'plain')}. To confirm this"
        " reading, pass --mask-ids cityscapes.",
    ),
}


@dataclass(frozen=True)
class Legend:
    """What the pixels of masks mean."""

    palette: Mapping[int, int] | None  # from 0xRRGGBB
    ids: str | None  # None leaves it to the name of each file
    class_count: int | None

    @classmethod
    def of(cls, options: Options) -> "Legend":
        if options.palette:
            return cls(read_palette(options.palette, options.class_names), None, None)
        ids = options.mask_ids or getattr(options.model, "mask_ids", None)
        return cls(None, ids, options.class_count)

    def settled(
        self, masks: Iterable[Tensor], data: Data, options: Options
    ) -> tuple["Legend", Data]:
        """Choose the ids if nobody stated them, and record the choice in the data."""
        if self.ids and not options.mask_ids:
            note = f"The masks were read with --mask-ids {self.ids}, as the model specifies."
            return self, replace(data, notes=[*data.notes, note])
        if self.ids is None and self.palette is None and _are_black_and_white(masks):
            return replace(self, ids="binary"), _assuming("binary", data)
        return self, data

    def read(self, path: Path, size: Sequence[int] | None = None) -> Tensor:
        with opened(path) as mask:
            return self.convert(mask, str(path), size)

    def convert(self, mask: Image.Image, name: str, size: Sequence[int] | None = None) -> Tensor:
        if mask.format in ("JPEG", "MPO"):
            raise InputError(
                f"The mask {name} is a JPEG file, whose compression changes labels. Use PNG."
            )
        if loses_low_byte(mask):
            raise InputError(
                f"The mask {name} has several 16-bit channels, which cannot be decoded exactly."
                " Save it with one channel."
            )
        mask = ImageOps.exif_transpose(mask)
        if size:
            mask = mask.resize((size[1], size[0]), Image.Resampling.NEAREST)
        palette = self.palette
        if palette is None and re.search(r"_gt(Fine|Coarse)_color\.\w+$", name):
            palette = read_palette("cityscapes", None)
        if palette is None:
            return self.labels(_indices(mask, name), name)
        colours = numpy.asarray(mask.convert("RGB"), numpy.int64) @ [2**16, 2**8, 1]
        return _mapped(colours, palette, name, "the colour #{:06x}, which is not in the palette")

    def labels(self, values: NDArray[Any], name: str) -> Tensor:
        """The class of each pixel, from the numbers that the mask stores."""
        ids = self.ids or ("cityscapes" if _has_label_ids(name) else "plain")
        if ids in MASK_IDS:
            return _mapped(values, MASK_IDS[ids], name, f"the value {{}}, which is not a {ids} id")
        labels = torch.from_numpy(values.astype(numpy.int64))
        if ids == "plain":
            return labels
        # Counting from one, 255 stands for class 254 in a model that has it, and else for void.
        has_class = self.class_count >= 255 if self.class_count else values.itemsize > 1
        return (labels - 1).masked_fill((labels == 255) & (not has_class), VOID)


def _assuming(ids: str, data: Data) -> Data:
    assumed = ASSUMPTIONS[ids]
    return replace(data, assumption=assumed, notes=[*data.notes, f"{assumed.reading}."])


def _are_black_and_white(masks: Iterable[Tensor]) -> bool:
    seen: set[int] = set()
    for mask in masks:
        seen.update(mask.unique().tolist())
        if seen - {0, 255}:
            return False
    return 255 in seen


def _has_label_ids(name: str) -> bool:
    return bool(re.search(r"_gt(Fine|Coarse)_labelIds\.\w+$", name))


def _indices(mask: Image.Image, name: str) -> NDArray[Any]:
    values = numpy.atleast_3d(numpy.asarray(mask))
    if mask.mode == "F" and (values != values.round()).any():
        raise InputError(f"The mask {name} holds fractions, not class indices.")
    if values.shape[2] >= 3 and (values[..., 1:3] != values[..., :1]).any():
        raise InputError(
            f"The mask {name} is in colour, and colours do not say which class is which. Pass"
            f" {option('palette', 'FILE')}, where FILE lists the colours or is `cityscapes` or"
            " `voc`."
        )
    return values[..., 0] != 0 if mask.mode == "1" else values[..., 0]


def _mapped(values: NDArray[Any], table: Mapping[int, int], name: str, unknown: str) -> Tensor:
    distinct, places = numpy.unique(values, return_inverse=True)
    if strangers := [each for each in distinct.tolist() if each not in table]:
        raise InputError(f"The mask {name} has {unknown.format(strangers[0])}.")
    labels = numpy.array([table[each] for each in distinct.tolist()], numpy.int64)
    return torch.from_numpy(labels[places].reshape(values.shape))


def read_palette(source: File, class_names: Sequence[str] | None) -> dict[int, int]:
    """Read `cityscapes`, `voc`, or a file with `R G B` and perhaps a name on each line."""
    if source == "cityscapes":
        scored = {colour: index for index, (_, colour) in enumerate(cityscapes.CLASSES.values())}
        return dict.fromkeys(cityscapes.UNSCORED_COLOURS, VOID) | scored
    if source == "voc":
        return {_voc_colour(index): index for index in range(21)} | {_voc_colour(255): VOID}
    names: dict[int, str] = {}
    for number, line in enumerate(read_text(Path(source)).split("\n"), 1):
        match = re.fullmatch(
            r"(\d{1,3})[\s,;]+(\d{1,3})[\s,;]+(\d{1,3})\b[\s,;]*(.*)", line.strip()
        )
        if match and max(channels := [int(each) for each in match.groups()[:3]]) < 256:
            if (colour := int.from_bytes(channels)) in names:
                raise InputError(f"Line {number} of {source} repeats a colour.")
            names[colour] = match[4]
        elif line.strip():
            raise InputError(f"Line {number} of {source} must be `R G B` or `R G B name`.")
    void = VOID_NAMES - set(map(fold, class_names or ()))
    named = {colour: name for colour, name in names.items() if fold(name) not in void}
    palette = {colour: index for index, colour in enumerate(named)}
    if class_names and all(named.values()):
        indices = class_indices(named.values(), class_names)
        palette = {colour: indices[name] for colour, name in named.items()}
    return dict.fromkeys(names, VOID) | palette


def _voc_colour(index: int) -> int:
    """The bits of the index are dealt to red, green and blue in turn, from their top bit down."""
    return sum((index >> bit & 1) << (23 - 8 * (bit % 3) - bit // 3) for bit in range(8))


def with_masks(data: Data, images: Path, folder: Path, options: Options) -> Data:
    """Label each image below `images` with its mask in `folder`."""
    names, size = data.names or (), data.x[0].shape[1:]
    paired, notes = _pair(names, folder)
    for name, mask in zip(names, paired, strict=True):
        require_same_view(header(images / name).size, header(folder / mask).size, folder / mask)
    legend, data = Legend.of(options), replace(data, notes=[*data.notes, *notes])
    if not any(_frame(mask) != mask for mask in paired):
        masks = map(legend.read, [folder / mask for mask in paired])
        legend, data = legend.settled(masks, data, options)
    elif legend.ids is None and legend.palette is None and any(map(_has_label_ids, paired)):
        data = _assuming("cityscapes", data)
    return replace(data, y=OnDemand(len(paired), lambda n: legend.read(folder / paired[n], size)))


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
            raise InputError(f"The image {name} has several masks in {folder}: {some(found)}.")
        elif owners.setdefault(found[0], name) != name:
            raise InputError(f"The mask {found[0]} fits both {owners[found[0]]} and {name}.")
    if alone:
        raise InputError(
            f"{len(alone)} of {len(names)} images have no mask in {folder}: {some(alone)}. A mask"
            " must be named like its image, and may add an ending such as _mask."
        )
    used = set(map(_frame, owners))
    if spare := [mask for mask in masks if _frame(mask) not in used]:
        notes.append(f"{len(spare)} masks belong to no image and were not scored: {some(spare)}.")
    return list(owners), notes


def _frame(mask: str) -> str:
    """Cityscapes has several files for each frame."""
    return re.sub(r"_gt(Fine|Coarse)_\w+\.\w+$", "", mask)


def require_same_view(image: Sequence[int], mask: Sequence[int], name: File) -> None:
    """Stop unless the two sizes have the same proportions."""
    if abs(image[0] * mask[1] / (image[1] * mask[0]) - 1) > 0.02:
        raise InputError(
            f"The mask {name} is {mask[0]}x{mask[1]}, but its image is {image[0]}x{image[1]} when"
            " upright, so they do not show the same view."
        )
