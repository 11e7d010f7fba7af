"""Data from folders, tables of labels and .npz files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from advgen.evaluation.data import Data, as_data
from advgen.evaluation.errors import InputError
from advgen.evaluation.loading.archives import load_archive
from advgen.evaluation.loading.classes import ClassNames, read_class_names
from advgen.evaluation.loading.folders import image_and_mask_folders, load_folder
from advgen.evaluation.loading.images import File, read_image, read_size
from advgen.evaluation.loading.normalising import Statistic
from advgen.evaluation.loading.tables import TABLE_SUFFIXES

__all__ = ["load_data", "read_image"]


def load_data(
    path: File,
    shape: str | int | Sequence[int] | None = None,
    class_names: ClassNames | None = None,
    *,
    model: Any = None,
    labels: File | None = None,
    masks: File | None = None,
    unlabelled: bool = False,
    palette: File | None = None,
    mask_ids: str | None = None,
    mean: Statistic | None = None,
    std: Statistic | None = None,
) -> Data:
    """Read a folder of images, a table that lists the images beside it, or a .npz file.

    `model` supplies the size, preprocessing and class names that are not given. Every option may
    be text, as typed on a command line. `mean` and `std` serve arrays that are stored normalised.
    """
    path = Path(path)
    size = None if shape is None else read_size(shape)
    names = read_class_names(class_names) if class_names else getattr(model, "class_names", None)
    if not path.exists():
        raise InputError(f"there is no folder or file {path}")
    if path.is_file() and path.suffix.lower() in TABLE_SUFFIXES and labels is None:
        path, labels = path.parent, path
    if path.is_file():
        if labels or masks or palette or mask_ids or unlabelled:
            raise InputError(f"the options for labels and masks need a folder, not {path}")
        data = load_archive(path, size or getattr(model, "input_shape", None), names)
        return as_data(data, mean=mean, std=std)
    if masks and unlabelled:
        raise InputError("--masks and --unlabelled contradict each other")
    if not (labels or masks):
        path, masks = image_and_mask_folders(path)
    if (palette or mask_ids) and not masks:
        raise InputError("--palette and --mask-ids describe masks: give --masks too")
    return load_folder(
        path,
        size,
        names,
        model,
        labels=Path(labels) if labels else None,
        masks=Path(masks) if masks and not unlabelled else None,
        unlabelled=unlabelled,
        palette=palette,
        mask_ids=mask_ids,
    )
