"""Images and labels in a .npz file."""

import math
import shutil
import zipfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy
import torch
from numpy.lib import format as npy
from numpy.typing import NDArray
from torch import Tensor

from advgen.evaluation.errors import InputError
from advgen.evaluation.loading.classes import with_classes
from advgen.evaluation.loading.columns import Data, OnDemand, Spool, tag_sets
from advgen.evaluation.loading.common import explained, option, some
from advgen.evaluation.loading.images import (
    MAX_PIXELS,
    bit_depth,
    has_channels_last,
    scaled,
    size_text,
)
from advgen.evaluation.loading.masks import Legend
from advgen.evaluation.loading.options import Options

ALWAYS_UNPACKED = 2**28  # bytes
MAX_INFLATION = 100
# The names of each array, the most telling first.
IMAGE_KEYS = "x", "X", "images", "x_test", "arr_0"
LABEL_KEYS = "y", "Y", "labels", "masks", "y_test", "arr_1"


@dataclass
class _Member:
    """An array of which only the header has been read."""

    stream: IO[bytes]
    shape: tuple[int, ...]
    is_fortran: bool
    dtype: numpy.dtype[Any]

    def whole(self) -> NDArray[Any]:
        values = numpy.frombuffer(self.stream.read(), self.dtype)
        return values.reshape(self.shape, order="F" if self.is_fortran else "C")

    def spooled(self) -> Spool:
        spool = Spool(self.shape[1:], self.dtype)
        if self.is_fortran:
            spool.file.write(self.whole().tobytes())
        else:
            shutil.copyfileobj(self.stream, spool.file)
        return spool


def load_archive(path: Path, options: Options) -> Data:
    failure = f"Cannot read {path} as an image folder, a table of labels or a .npz file"
    with explained(failure), zipfile.ZipFile(path) as archive:
        unpacked = sum(each.file_size for each in archive.infolist())
        if unpacked > max(ALWAYS_UNPACKED, MAX_INFLATION * path.stat().st_size):
            raise InputError(
                f"{path} would unpack to {unpacked >> 20} MiB, over the limit of {MAX_INFLATION}"
                " times its size. If you trust it, save it again with numpy.savez, uncompressed."
            )
        keys = [name.removesuffix(".npy") for name in archive.namelist()]
        image_key = next((key for key in IMAGE_KEYS if key in keys), None)
        if image_key is None:
            raise InputError(
                f"{path} holds {some(keys)}. Call its images `x`, and any labels and tags `y` and"
                " `tags`."
            )
        images, notes = _images(_member(archive, image_key), options)
        data = Data(images, class_names=options.class_names, notes=notes)
        if "tags" in keys:
            tags = _member(archive, "tags").whole().astype(str).tolist()
            data = replace(data, tags=tag_sets(tags))
        others = [key for key in keys if key not in (image_key, "tags")]
        label_key = _label_key(path, others, options)
        return _with_labels(data, _member(archive, label_key), options) if label_key else data


def _label_key(path: Path, keys: list[str], options: Options) -> str | None:
    if options.unlabelled or (not keys and options.label_key is None):
        return None
    wanted = LABEL_KEYS if options.label_key is None else [str(options.label_key)]
    if key := next((each for each in wanted if each in keys), None):
        return key
    raise InputError(
        f"{path} has no array `{wanted[0]}`. Beside the images it holds {some(keys) or 'nothing'}."
        f" Name the array of labels with {option('label_key', 'NAME')}, or pass --unlabelled."
    )


def _with_labels(data: Data, y: _Member, options: Options) -> Data:
    if len(y.shape) >= 3:
        return _with_masks(data, y, options)
    if options.mask_ids:
        raise InputError("--mask-ids describes masks, but the labels of the .npz file are not.")
    if y.dtype.kind in "US":
        return with_classes(data, y.whole().astype(str).ravel().tolist(), options)
    return replace(data, y=_numbers(y.whole()))


def _with_masks(data: Data, y: _Member, options: Options) -> Data:
    spool, legend = y.spooled(), Legend.of(options)
    if legend.ids and not options.mask_ids:
        raise InputError(
            f"The model expects mask files to be read with --mask-ids {legend.ids}, but an array"
            " may have been converted already. If it holds the values of the files, pass"
            f" {option('mask_ids', legend.ids)}. If it holds class indices, pass --mask-ids plain."
        )

    def stored(number: int) -> NDArray[Any]:
        return spool[number][..., 0] if y.shape[3:] == (1,) else spool[number]

    def read(number: int) -> Tensor:
        values = stored(number)
        return legend.labels(values, f"number {number}") if legend.ids else _numbers(values)

    masks = (_numbers(stored(number)) for number in range(y.shape[0]))
    legend, data = legend.settled(masks, data, options)
    return replace(data, y=OnDemand(y.shape[0], read))


def _member(archive: zipfile.ZipFile, key: str) -> _Member:
    name = f"{key}.npy"
    where, stream = f"The array `{key}` in {archive.filename}", archive.open(name)
    is_first = npy.read_magic(stream) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
    member = _Member(stream, *read_header(stream))
    if member.dtype.hasobject:
        raise InputError(
            f"{where} holds pickled objects, which can run code when they are read. Save"
            " an array of numbers or strings."
        )
    stored = archive.getinfo(name).file_size - stream.tell()
    if math.prod(member.shape) * member.dtype.itemsize != stored:
        raise InputError(
            f"{where} is damaged: {stored} bytes are not an array of the shape {member.shape}."
        )
    if not member.shape or not stored:
        raise InputError(
            f"{where} must have an entry for each image, but has the shape {member.shape}."
        )
    if math.prod(member.shape[1:]) > 4 * MAX_PIXELS:
        raise InputError(f"{where} has more than the limit of {MAX_PIXELS:,} pixels in an image.")
    return member


def _numbers(values: NDArray[Any]) -> Tensor:
    return torch.from_numpy(values.astype("float32" if values.dtype.kind == "f" else "int64"))


def _images(x: _Member, options: Options) -> tuple[OnDemand, list[str]]:
    if len(x.shape) not in (3, 4):
        raise InputError(
            f"The images must be (N, C, H, W), (N, H, W, C) or (N, H, W), not {x.shape}."
        )
    if x.dtype.kind != "f" and (x.dtype.kind != "u" or x.dtype.itemsize > 2):
        raise InputError(f"The images must be uint8, uint16 or floats in [0, 1], not {x.dtype}.")
    is_last, spool = len(x.shape) == 4 and has_channels_last(x.shape[1:], options), x.spooled()
    bits = 8
    if x.dtype.kind == "u" and x.dtype.itemsize == 2:
        bits = bit_depth((int(spool[n].max()) for n in range(x.shape[0])), options.bit_depth)

    def read(number: int) -> Tensor:
        image = _numbers(spool[number])
        image = image if x.dtype.kind == "f" else scaled(image, bits, f"image {number}")
        return image.movedim(2, 0).contiguous() if is_last else image.view(-1, *image.shape[-2:])

    shape = tuple(read(0).shape)
    wanted = options.shape or getattr(options.model, "input_shape", None)
    if wanted is None or shape[-len(wanted) :] == tuple(wanted):
        return OnDemand(x.shape[0], read), []
    sizes = f"the images are {size_text(shape)}, not {size_text(wanted)}"
    if options.shape:
        raise InputError(f"Arrays are not resized, and {sizes}. Resize them before saving them.")
    return OnDemand(x.shape[0], read), [f"Arrays are not resized: {sizes} as the model states."]
