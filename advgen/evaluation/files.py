"""Data from an image folder or a .npz file."""

import os
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy
import torch
from PIL import Image, ImageOps
from torch import Tensor

from advgen.evaluation.data import Data, as_data
from advgen.evaluation.errors import InputError
from advgen.ontology.findings import SpecError
from advgen.synthesizer.filling import class_index

IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp"}


class OnDemand:
    """Items that are read only when they are asked for."""

    def __init__(self, count: int, read: Callable[[int], Tensor]) -> None:
        self.count, self.read = count, read

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, which: Any) -> Tensor:
        index = torch.arange(self.count, device="cpu")[which]
        return (
            torch.stack([*map(self.read, index.tolist())]) if index.ndim else self.read(int(index))
        )


def read_image(path: str | os.PathLike[str], shape: Sequence[int] | None = None) -> Tensor:
    """As CHW in [0, 1]; with a shape, scaled to cover it and cropped at the centre."""
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file).convert("L" if shape and shape[0] == 1 else "RGB")
    except (OSError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the image {path}: {error}") from error
    if shape:
        image = ImageOps.fit(image, (shape[2], shape[1]))
    return torch.from_numpy(numpy.atleast_3d(numpy.array(image))).permute(2, 0, 1) / 255


def load_data(
    path: Path, shape: Sequence[int] | None = None, class_names: Sequence[str] | None = None
) -> Data:
    if path.is_dir():
        return _folder(path, shape, class_names)
    try:
        with numpy.load(path) as stored:
            if "x" not in stored:
                raise InputError(
                    f"{path} holds {list(stored)}; it needs `x`, and may have `y` and `tags`"
                )
            x, y, tags = stored["x"], stored.get("y"), stored.get("tags")
    except (OSError, EOFError, TypeError, zipfile.BadZipFile, ValueError) as error:
        raise InputError(
            f"cannot read {path} as an image folder or a .npz file: {error}"
        ) from error
    images = torch.from_numpy(x)
    return as_data(
        images / 255 if x.dtype == numpy.uint8 else images,
        y,
        None if tags is None else tags.tolist(),
    )


def _folder(root: Path, shape: Sequence[int] | None, class_names: Sequence[str] | None) -> Data:
    """Images in folders named after their classes, or unlabelled images side by side."""
    files = sorted(file for file in root.rglob("*") if file.suffix.lower() in IMAGE_SUFFIXES)
    if not files:
        raise InputError(f"there are no images in {root}")
    shape = shape or read_image(files[0]).shape
    names = [file.relative_to(root).as_posix() for file in files]
    images = OnDemand(len(files), lambda number: read_image(files[number], shape))
    folders = [name.partition("/")[0] for name in names if "/" in name]
    if not folders:
        return Data(images, names=names)
    if len(folders) < len(files):
        raise InputError(f"{root} has images both in class folders and beside them")
    classes = _class_indices(sorted(set(folders)), class_names)
    return Data(images, torch.tensor([classes[folder] for folder in folders]), names)


def _class_indices(folders: list[str], class_names: Sequence[str] | None) -> dict[str, int]:
    if all(folder.isdecimal() for folder in folders):
        return {folder: int(folder) for folder in folders}
    if not class_names:
        return {folder: number for number, folder in enumerate(folders)}
    try:
        return {folder: class_index(folder, list(class_names)) for folder in folders}
    except SpecError as error:
        raise InputError(f"a folder matches no class of the model: {error}") from error
