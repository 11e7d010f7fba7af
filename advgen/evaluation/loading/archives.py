"""Images and labels in a .npz file."""

import math
import shutil
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy
import torch
from numpy.lib import format as npy
from numpy.typing import NDArray
from torch import Tensor

from advgen.evaluation.data import Data, tag_sets
from advgen.evaluation.errors import InputError
from advgen.evaluation.loading.classes import match_classes
from advgen.evaluation.loading.columns import OnDemand, Spool
from advgen.evaluation.loading.common import explained, some
from advgen.evaluation.loading.images import MAX_PIXELS, size_text

ALWAYS_UNPACKED = 2**28  # bytes
MAX_INFLATION = 100
KEYS = {
    "x": ("x", "X", "images", "x_test", "arr_0"),
    "y": ("y", "Y", "labels", "masks", "y_test", "arr_1"),
    "tags": ("tags",),
}
CHANNELS = (1, 3, 4)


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


def load_archive(
    path: Path, shape: Sequence[int] | None, class_names: Sequence[str] | None
) -> Data:
    failure = f"cannot read {path} as an image folder, a table of labels or a .npz file"
    with explained(failure), zipfile.ZipFile(path) as archive:
        unpacked = sum(each.file_size for each in archive.infolist())
        if unpacked > max(ALWAYS_UNPACKED, MAX_INFLATION * path.stat().st_size):
            raise InputError(
                f"{path} would unpack to {unpacked >> 20} MiB, over the limit of {MAX_INFLATION}"
                " times its size; if it is sound, save it with numpy.savez, uncompressed"
            )
        x, y, tags = (_member(archive, keys) for keys in KEYS.values())
        if x is None:
            held = some([name.removesuffix(".npy") for name in archive.namelist()])
            raise InputError(f"{path} holds {held}; it needs `x`, and may have `y` and `tags`")
        images, notes = _images(x, shape)
        labels: Any = None
        if y and y.dtype.kind in "US":
            found = y.whole().astype(str).ravel().tolist()
            indices, class_names, assumed = match_classes(found, class_names)
            labels, notes = (
                torch.tensor([indices[each] for each in found], device="cpu"),
                notes + assumed,
            )
        elif y and len(y.shape) < 3:
            labels = _numbers(y.whole())
        elif y:
            maps = y.spooled()
            is_last = len(y.shape) == 4 and y.shape[3] == 1
            labels = OnDemand(
                y.shape[0], lambda n: _numbers(maps[n][..., 0] if is_last else maps[n])
            )
        marks = tag_sets(tags.whole().astype(str).tolist()) if tags else None
        return Data(images, labels, tags=marks, class_names=class_names, notes=notes)


def _member(archive: zipfile.ZipFile, keys: Sequence[str]) -> _Member | None:
    name = next((f"{key}.npy" for key in keys if f"{key}.npy" in archive.namelist()), None)
    if name is None:
        return None
    where, stream = f"`{name.removesuffix('.npy')}` in {archive.filename}", archive.open(name)
    is_first = npy.read_magic(stream) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
    member = _Member(stream, *read_header(stream))
    if member.dtype.hasobject:
        raise InputError(f"{where} holds pickled objects, which can run code: save a plain array")
    stored = archive.getinfo(name).file_size - stream.tell()
    if math.prod(member.shape) * member.dtype.itemsize != stored:
        raise InputError(f"{where} is damaged: {stored} bytes are not an array of {member.shape}")
    if not member.shape or not stored:
        raise InputError(f"{where} must have an entry for each image, but is {member.shape}")
    if math.prod(member.shape[1:]) > 4 * MAX_PIXELS:
        raise InputError(f"{where} has more than the limit of {MAX_PIXELS:,} pixels an image")
    return member


def _numbers(values: NDArray[Any]) -> Tensor:
    return torch.from_numpy(values.astype("float32" if values.dtype.kind == "f" else "int64"))


def _images(x: _Member, wanted: Sequence[int] | None) -> tuple[OnDemand, list[str]]:
    if len(x.shape) not in (3, 4):
        raise InputError(f"images must be (N, C, H, W), (N, H, W, C) or (N, H, W), not {x.shape}")
    if x.dtype.kind != "f" and (x.dtype.kind != "u" or x.dtype.itemsize > 2):
        raise InputError(f"images must be uint8, uint16 or floats in [0, 1], not {x.dtype}")
    white = 1 if x.dtype.kind == "f" else numpy.iinfo(x.dtype).max
    is_last, spool = len(x.shape) == 4 and _has_channels_last(x.shape[1:], wanted), x.spooled()

    def read(number: int) -> Tensor:
        image = _numbers(spool[number]) / white
        return image.movedim(2, 0).contiguous() if is_last else image.view(-1, *image.shape[-2:])

    shape = tuple(read(0).shape)
    if wanted is None or shape[-len(wanted) :] == tuple(wanted):
        return OnDemand(x.shape[0], read), []
    note = f"Arrays are not resized: the images are {size_text(shape)}, not {size_text(wanted)}."
    return OnDemand(x.shape[0], read), [note]


def _has_channels_last(shape: tuple[int, ...], wanted: Sequence[int] | None) -> bool:
    first, last = shape[0] in CHANNELS, shape[2] in CHANNELS
    if not (first and last):
        return last
    for is_last, reading in (False, shape), (True, (shape[2], *shape[:2])):
        if wanted and reading[-len(wanted) :] == tuple(wanted):
            return is_last
    raise InputError(
        f"images of {size_text(shape)} may have their channels first or last: give --size as"
        " CHANNELSxHEIGHTxWIDTH"
    )
