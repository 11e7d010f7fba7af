"""Label maps and masks inside a spec, packed so that specs and generated modules carry them."""

import base64
import zlib
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pydantic import BaseModel, ConfigDict, PositiveInt, model_validator

if TYPE_CHECKING:
    from numpy.typing import NDArray

MAX_PIXELS = 2**24
SUFFIXES = (".png", ".npy", ".bmp", ".tif", ".tiff")


class LabelMap(BaseModel):
    """Little-endian int16 values, row by row, compressed with zlib and written in base64."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    height: PositiveInt
    width: PositiveInt
    packed: str

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        _check_size(self.height * self.width)
        if len(self._bytes()) != 2 * self.height * self.width:
            raise ValueError(f"the packed map is not {self.height}x{self.width}")
        return self

    def _bytes(self) -> bytes:
        try:
            compressed = base64.b64decode(self.packed, validate=True)
            return zlib.decompressobj().decompress(compressed, 2 * self.height * self.width + 1)
        except zlib.error as error:
            raise ValueError(f"the packed map is damaged: {error}") from error

    def array(self) -> "NDArray[Any]":
        import numpy

        values = numpy.frombuffer(self._bytes(), "<i2")
        return values.reshape(self.height, self.width).astype("int64")

    @classmethod
    def of(cls, values: Any) -> "LabelMap":
        """From nested lists, an array or a tensor."""
        import numpy

        array = numpy.asarray(values.cpu() if hasattr(values, "cpu") else values)
        while array.ndim > 2 and len(array) == 1:
            array = array[0]
        if array.ndim != 2 or array.dtype.kind not in "biuf":
            raise ValueError(
                f"a map needs one whole number for each pixel, but its shape is {array.shape}"
            )
        _check_size(array.size)
        if not numpy.isfinite(array).all() or (array.astype("<i2") != array).any():
            raise ValueError("a map may hold only whole numbers up to 32767")
        packed = base64.b64encode(zlib.compress(array.astype("<i2").tobytes(), 9)).decode()
        return cls(height=array.shape[0], width=array.shape[1], packed=packed)

    @classmethod
    def read(cls, path: Path, *, as_mask: bool = False) -> "LabelMap":
        """From a .npy file or a grey or palette image; a mask may be a colour image too."""
        import numpy
        from PIL import Image

        try:
            if path.suffix.lower() == ".npy":
                return cls.of(numpy.load(path, mmap_mode="r"))
            with Image.open(path) as image:
                _check_size(image.height * image.width)
                return cls.of(numpy.asarray(image.convert("L")) > 0 if as_mask else image)
        except (OSError, EOFError, Image.DecompressionBombError) as error:
            raise ValueError(f"cannot read {path}: {error}") from error


def _check_size(pixels: int) -> None:
    if pixels > MAX_PIXELS:
        raise ValueError(f"a map may have at most {MAX_PIXELS:,} pixels")
