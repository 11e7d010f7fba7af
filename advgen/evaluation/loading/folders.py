"""A folder of images, labelled by its subfolders, by a table, by masks, or not at all."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from advgen.evaluation.data import Data
from advgen.evaluation.errors import InputError
from advgen.evaluation.loading import cityscapes
from advgen.evaluation.loading.classes import match_classes
from advgen.evaluation.loading.columns import OnDemand
from advgen.evaluation.loading.common import some
from advgen.evaluation.loading.images import File, header, read_image, size_text
from advgen.evaluation.loading.listing import list_images, subfolders
from advgen.evaluation.loading.masks import load_masks, read_palette
from advgen.evaluation.loading.normalising import Normalised
from advgen.evaluation.loading.tables import read_table

IMAGE_FOLDERS = {"images", "imgs", "leftimg8bit"}
MASK_FOLDERS = {"masks", "labels", "annotations", "gtfine"}
SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}


def image_and_mask_folders(root: Path) -> tuple[Path, Path | None]:
    """Two such folders side by side are not two classes."""
    inside = subfolders(root)
    images, masks = (
        [name for name in inside if name.lower() in names]
        for names in (IMAGE_FOLDERS, MASK_FOLDERS)
    )
    return (root / images[0], root / masks[0]) if len(images) == len(masks) == 1 else (root, None)


def load_folder(
    root: Path,
    shape: Sequence[int] | None,
    class_names: Sequence[str] | None,
    model: Any,
    *,
    labels: Path | None,
    masks: Path | None,
    unlabelled: bool,
    palette: File | None,
    mask_ids: str | None,
) -> Data:
    names, notes = list_images(root)
    found: list[str] = []
    tags, y = None, None
    if masks and masks.resolve().is_relative_to(root.resolve()):
        below = masks.resolve().relative_to(root.resolve())
        names = [name for name in names if not Path(name).is_relative_to(below)]
        if not names:
            raise InputError(f"the images and the masks need a folder each, not both {root}")
    if labels:
        table = read_table(labels, root, names, class_names)
        names, found, tags = table.names, table.labels, table.tags or None
        notes = table.notes  # the table says what counts, so other files need no mention
    if found and masks:
        raise InputError(f"both {labels} and the masks give labels: keep one")
    classes = found
    if not (labels or masks or unlabelled):
        found = _class_folders(root, names)
        # Without names to go by, an empty folder still holds its place in the order.
        classes = subfolders(root) if found and not class_names else found
    x, sized = _images(root, names, shape, model, stretch=masks is not None)
    if masks:
        colours = None if palette is None else read_palette(palette, class_names)
        y, remarks = load_masks(root, names, masks, x[0].shape[1:], colours, mask_ids)
        return Data(x, y, names, tags, class_names, notes + sized + remarks)
    if found and not unlabelled:
        indices, class_names, assumed = match_classes(classes, class_names)
        notes += assumed
        if not labels and not class_names:
            notes.append("The folders' names were read as the indices of the model's outputs.")
        index = torch.tensor([indices[each] for each in found], device="cpu")
        return Data(x, index, names, tags, class_names, notes + sized)
    return Data(x, None, names, tags, class_names, notes + sized)


def _class_folders(root: Path, names: list[str]) -> list[str]:
    """The class of each image; empty for a flat folder."""
    folders = [name.partition("/")[0] for name in names if "/" in name]
    if not folders:
        return []
    otherwise = "if the folders are not classes, give --labels, --masks or --unlabelled"
    if len(folders) < len(names):
        loose = some([name for name in names if "/" not in name])
        raise InputError(
            f"{root} has images both in class folders and beside them ({loose}); {otherwise}"
        )
    if {folder.lower() for folder in folders} <= SPLITS:
        raise InputError(f"{root} holds splits: name one, such as {root / folders[-1]}")
    if cityscapes.IMAGE_ENDING in names[0]:
        raise InputError(f"{root} holds Cityscapes images by city; {otherwise}")
    return folders


def _images(
    root: Path, names: list[str], shape: Sequence[int] | None, model: Any, stretch: bool
) -> tuple[OnDemand, list[str]]:
    """All at one size, with a note on what was done to reach it."""
    is_grey, sizes = _survey(root, names)
    preprocess = model.preprocess if isinstance(model, Normalised) and not shape else None
    stated = shape or getattr(model, "input_shape", None)
    if not stated and preprocess:
        stated = read_image(root / names[0], preprocess=preprocess).shape
    size = tuple(stated or sizes.most_common(1)[0][0])
    if len(size) == 2:
        size = (1 if is_grey and _takes_grey(model, size) else 3, *size)
    preprocess = None if stretch else preprocess  # it may crop, and the mask is not cropped
    images = OnDemand(
        len(names),
        lambda number: read_image(
            root / names[number], size, stretch=stretch, preprocess=preprocess
        ),
    )
    target = size_text(size[1:])
    if preprocess:
        return images, [f"The model's own preprocessing made the images {target}; eps holds there."]
    changed = len(names) - sizes[size[1], size[2]]
    how = "stretched" if stretch else "scaled and cropped at the centre"
    why = "" if stated else ", the most common size (--size sets another)"
    note = f"{changed} of {len(names)} images were {how} to {target}{why}; eps holds there."
    return images, [note] * bool(changed)


def _survey(root: Path, names: list[str]) -> tuple[bool, Counter[tuple[int, int]]]:
    """Whether all are grey, and their sizes. Every bad header is found before the run starts."""
    are_grey, sizes, faults = True, Counter[tuple[int, int]](), []
    for name in names:
        try:
            is_grey, height, width = header(root / name)
        except InputError as error:
            faults.append(str(error))
        else:
            are_grey &= is_grey
            sizes[height, width] += 1
    if faults:
        listed = some(faults, 10, "\n")
        raise InputError(f"{len(faults)} of {len(names)} images are unusable:\n{listed}")
    return are_grey, sizes


def _takes_grey(model: Any, size: Sequence[int]) -> bool:
    """Going by its first convolution or linear layer."""
    weights = model.parameters() if isinstance(model, nn.Module) else iter(())
    first = next((each for each in weights if each.ndim > 1), None)
    return first is not None and first.shape[1] in (1, size[0] * size[1])
