"""`load_data`: images and labels from folders, tables, .npz files and data sets."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from advgen.evaluation.data import Data, as_data
from advgen.evaluation.errors import InputError
from advgen.evaluation.loading.archives import load_archive
from advgen.evaluation.loading.classes import ClassNames, read_class_names
from advgen.evaluation.loading.datasets import is_dataset, load_dataset
from advgen.evaluation.loading.folders import load_folder
from advgen.evaluation.loading.images import File, read_image, read_size
from advgen.evaluation.loading.normalising import Statistic
from advgen.evaluation.loading.options import Options
from advgen.evaluation.loading.tables import TABLE_SUFFIXES

__all__ = ["load_data", "read_image"]


def load_data(
    path: File | Any,
    shape: str | int | Sequence[int] | None = None,
    class_names: ClassNames | None = None,
    *,
    model: Any = None,
    labels: File | None = None,
    masks: File | None = None,
    unlabelled: bool = False,
    label_key: str | int | None = None,
    class_order: str | None = None,
    palette: File | None = None,
    mask_ids: str | None = None,
    bit_depth: int | None = None,
    layout: str | None = None,
    mean: Statistic | None = None,
    std: Statistic | None = None,
) -> Data:
    """Read a folder of images, a table that lists the images beside it, or a .npz file.

    In place of a path, it also takes a data set, a loader or a tensor. `model` supplies the size,
    preprocessing and class names that are not given. `mean` and `std` are for arrays that are
    stored normalised. docs/models-and-data.md describes every option.
    """
    names = read_class_names(class_names) if class_names else getattr(model, "class_names", None)
    options = Options(
        shape=None if shape is None else read_size(shape),
        class_names=names,
        model=model,
        labels=Path(labels) if labels else None,
        masks=Path(masks) if masks else None,
        unlabelled=unlabelled,
        label_key=label_key,
        class_order=class_order,
        palette=os.fspath(palette) if palette else None,
        mask_ids=mask_ids,
        bit_depth=bit_depth,
        layout=layout and layout.upper(),
    )
    if isinstance(path, str | os.PathLike):
        path = Path(path)
        if not path.exists():
            raise InputError(f"There is no folder or file {path}.")
        if path.is_dir():
            return load_folder(path, options)
        if path.suffix.lower() in TABLE_SUFFIXES and not labels:
            return load_folder(path.parent, replace(options, labels=path))
    if labels or masks or (palette and not is_dataset(path)):
        raise InputError("--labels, --masks and --palette go with a folder of images.")
    if isinstance(path, Path):
        return as_data(load_archive(path, options), mean=mean, std=std)
    if is_dataset(path):
        return as_data(load_dataset(path, options), mean=mean, std=std)
    return as_data(path, mean=mean, std=std, layout=options.layout)
