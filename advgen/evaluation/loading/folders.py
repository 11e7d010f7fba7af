"""A folder of images, labelled by its subfolders, by a table, by masks, or not at all."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from advgen.evaluation.errors import InputError
from advgen.evaluation.loading import cityscapes
from advgen.evaluation.loading.classes import require_one_order, with_classes
from advgen.evaluation.loading.columns import Data, OnDemand
from advgen.evaluation.loading.common import option, some
from advgen.evaluation.loading.images import (
    Header,
    ImageReader,
    bit_depth,
    brightest_in,
    header,
    opened,
    reader_for,
    size_text,
    takes_grey,
)
from advgen.evaluation.loading.listing import list_images, subfolders
from advgen.evaluation.loading.masks import with_masks
from advgen.evaluation.loading.options import Options
from advgen.evaluation.loading.tables import read_table

IMAGE_FOLDERS = {"images", "imgs", "leftimg8bit"}
MASK_FOLDERS = {"masks", "labels", "annotations", "gtfine"}
SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}
EPS = "The bound eps applies at that size."


def load_folder(root: Path, options: Options) -> Data:
    masks = options.masks
    if not (options.labels or masks):
        root, masks = _image_and_mask_folders(root)
    if (options.palette or options.mask_ids) and not masks:
        raise InputError("--palette and --mask-ids describe masks, so give --masks too.")
    if options.label_key is not None and not options.labels:
        raise InputError("--label-key names a column of a table, so give --labels too.")
    masks = None if options.unlabelled else masks
    names, notes = list_images(root)
    if masks:
        names = _outside(masks, root, names)
    table = options.labels and read_table(options.labels, root, names, options)
    if table:
        # The table says which files count, so the others need no mention.
        names, notes = table.names, table.notes
    x, resized = _images(root, names, options, has_masks=masks is not None)
    tags = table.tags if table and table.tags else None
    data = Data(x, None, names, tags, options.class_names, notes + resized)
    if options.unlabelled:
        return data
    if masks:
        if table and table.labels:
            raise InputError(f"Both {options.labels} and the masks give labels. Keep only one.")
        return with_masks(data, root, masks, options)
    if table:
        return with_classes(data, table.labels, options) if table.labels else data
    return _with_class_folders(data, root, names, options)


def _image_and_mask_folders(root: Path) -> tuple[Path, Path | None]:
    """Two such folders side by side are not two classes."""
    inside = subfolders(root)
    images, masks = (
        [name for name in inside if name.lower() in names]
        for names in (IMAGE_FOLDERS, MASK_FOLDERS)
    )
    return (root / images[0], root / masks[0]) if len(images) == len(masks) == 1 else (root, None)


def _outside(masks: Path, root: Path, names: list[str]) -> list[str]:
    """The images that are not themselves in the folder of masks."""
    if not masks.resolve().is_relative_to(root.resolve()):
        return names
    below = masks.resolve().relative_to(root.resolve())
    names = [name for name in names if not Path(name).is_relative_to(below)]
    if not names:
        raise InputError(f"The images and the masks are both in {root}, but need a folder each.")
    return names


def _with_class_folders(data: Data, root: Path, names: list[str], options: Options) -> Data:
    folders = [name.partition("/")[0] for name in names if "/" in name]
    if not folders:
        _require_no_table(root)
        return data
    otherwise = "If the folders are not classes, give --labels, --masks or --unlabelled."
    if len(folders) < len(names):
        loose = some([name for name in names if "/" not in name])
        raise InputError(
            f"{root} has images both in class folders and beside them ({loose}). {otherwise}"
        )
    if {folder.lower() for folder in folders} <= SPLITS:
        raise InputError(
            f"{root} holds the splits of a data set. Name one, such as {root / folders[-1]}."
        )
    if cityscapes.IMAGE_ENDING in names[0]:
        raise InputError(
            f"{root} holds Cityscapes images, with a folder for each city. {otherwise}"
        )
    # Where classes are not matched by name, an empty folder still holds its place in the order.
    is_by_name = options.class_names and not options.class_order
    classes = [] if is_by_name else subfolders(root)
    require_one_order(classes, options)
    data = with_classes(data, folders, options, classes)
    if data.class_names:
        return data
    note = "The folders' names were read as the indices of the model's outputs."
    return replace(data, notes=[*data.notes, note])


def _require_no_table(root: Path) -> None:
    """A flat folder has no labels, unless they are in a table that the user forgot to name."""
    for path in sorted(root.glob("[!.]*")):
        if path.suffix.lower() in (".csv", ".tsv"):
            raise InputError(
                f"{root} has no class folders, but holds the table {path.name}. If that has the"
                f" labels, pass {option('labels', str(path))}. To use the model's own predictions"
                " as labels, pass --unlabelled."
            )


def _images(
    root: Path, names: list[str], options: Options, has_masks: bool
) -> tuple[OnDemand, list[str]]:
    """All images at one size, with a note on what was done to reach it."""
    headers = _headers(root, names)
    deep = (root / name for name, each in zip(names, headers, strict=True) if each.is_deep)
    bits = bit_depth(map(brightest_in, deep), options.bit_depth)
    are_grey, sizes = all(each.is_grey for each in headers), Counter(each.size for each in headers)
    with opened(root / names[0]) as first:
        stated = reader_for(first, are_grey, bits, options, has_masks=has_masks)
    usual = sizes.most_common(1)[0][0]
    channels = 1 if are_grey and takes_grey(options.model, usual) else 3
    reader = stated or ImageReader((channels, *usual), bits, stretch=has_masks)
    images = OnDemand(len(names), lambda number: reader.read(root / names[number]))
    height, width = (reader.shape or usual)[-2:]
    target = size_text((height, width))
    if reader.preprocess:
        return images, [f"The model's own preprocessing resized the images to {target}. {EPS}"]
    changed = len(names) - sizes[height, width]
    how = "stretched" if has_masks else "scaled and cropped at the centre"
    why = "" if stated else ", the most common size (--size sets another)"
    note = f"{changed} of {len(names)} images were {how} to {target}{why}. {EPS}"
    return images, [note] if changed else []


def _headers(root: Path, names: Sequence[str]) -> list[Header]:
    """Every bad header is found before the run starts."""
    headers, faults = [], []
    for name in names:
        try:
            headers.append(header(root / name))
        except InputError as error:
            faults.append(str(error))
    if faults:
        listed = some(faults, 10, "\n")
        raise InputError(f"{len(faults)} of {len(names)} images are unusable:\n{listed}")
    return headers
