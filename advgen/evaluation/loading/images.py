"""Images as tensors: decoding, bit depth, size and the order of the axes."""

import os
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy
import torch
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from torch import Tensor, nn

from advgen.evaluation.errors import InputError
from advgen.evaluation.loading.common import explained, option
from advgen.evaluation.loading.normalising import Normalised, Preprocess
from advgen.evaluation.loading.options import Options

MAX_PIXELS = 80_000_000
MAX_ASPECT = 100  # scaling the shorter side of a sliver up makes a huge image
# Pillow goes by content, and would hand PostScript in a file called .png to an interpreter.
FORMATS = ("PNG", "JPEG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF", "JPEG2000")
SCAN_BITS = 14  # scanners and cameras store up to this many bits in a 16-bit file, unscaled

File = str | os.PathLike[str]


@contextmanager
def opened(path: File) -> Iterator[Image.Image]:
    """An image of which only the header has been read."""
    too_large = InputError(f"{path} has more than the limit of {MAX_PIXELS:,} pixels.")
    with explained(f"Cannot read the image {path}"), warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)
        try:
            with Image.open(path, formats=FORMATS) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise too_large
                yield image
        except Image.DecompressionBombError as error:
            raise too_large from error
        except UnidentifiedImageError as error:
            raise InputError(
                f"Cannot read the image {path}. It is damaged, or its format is not one of"
                f" {', '.join(FORMATS)}."
            ) from error


class Header(NamedTuple):
    size: tuple[int, int]  # height and width when upright
    is_grey: bool
    is_deep: bool  # it has 16 bits for each value


def header(path: File) -> Header:
    with opened(path) as image:
        # Asking a PNG without EXIF in its header would decode it, and TIFF turns its own size.
        has_exif = "exif" in image.info and image.format != "TIFF"
        is_turned = has_exif and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        width, height = image.size[::-1] if is_turned else image.size
        return Header((height, width), is_grey(image), is_deep(image))


def is_grey(image: Image.Image) -> bool:
    return Image.getmodebase(image.mode) == "L"


def is_deep(image: Image.Image) -> bool:
    return image.mode.startswith("I") or loses_low_byte(image)


def loses_low_byte(image: Image.Image) -> bool:
    """Pillow has no 16-bit colour. Only an image that is not yet decoded shows that it had."""
    tiles = getattr(image, "tile", ())
    return any(re.search(r"(RGB.?|LA);16[BLN]", str(tile.args)) for tile in tiles)


def brightest(image: Image.Image) -> int:
    """The largest value of a 16-bit image."""
    if loses_low_byte(image):
        return int(numpy.asarray(image.convert("RGB")).max()) << 8 | 0xFF
    return int(numpy.asarray(image).max())


def brightest_in(path: File) -> int:
    with opened(path) as image:
        return brightest(image)


def bit_depth(maxima: Iterable[int], stated: int | None) -> int:
    """How many bits 16-bit images use, given the largest value of each."""
    if stated:
        return stated
    largest = 0
    for value in maxima:
        if value >= 2**SCAN_BITS:
            return 16
        largest = max(largest, value)
    if not largest:
        return 16
    likely = next(bits for bits in (8, 10, 12, 14) if largest < 2**bits)
    raise InputError(
        f"The images are stored with 16 bits, but no value is above {largest}, so it is unclear"
        f" which value is white. If they are {likely}-bit images, pass"
        f" {option('bit_depth', likely)}. If the model expects them divided by 65535, pass"
        " --bit-depth 16."
    )


def scaled(values: Tensor, bits: int, name: File) -> Tensor:
    """Whole numbers of so many bits as floats in [0, 1]."""
    values, white = values.float(), 2**bits - 1
    if not 0 <= values.min() <= values.max() <= white:
        raise InputError(
            f"The values of {name} span {values.min():.0f} to {values.max():.0f}, but {bits}-bit"
            f" images go from 0 for black to {white} for white. Check --bit-depth, or scale the"
            " images to [0, 1] yourself and save them as a .npz file."
        )
    return values / white


@dataclass(frozen=True)
class ImageReader:
    """Turns images into CHW tensors in [0, 1].

    With a shape, an image is scaled to cover it and cropped at the centre, or else stretched. A
    model's own `preprocess` takes the place of that.
    """

    shape: Sequence[int] | None = None
    bits: int = 16
    stretch: bool = False
    preprocess: Preprocess | None = None
    channels: int = 3  # without a shape

    def read(self, path: File) -> Tensor:
        with opened(path) as image:
            return self.convert(image, path)

    def convert(self, image: Image.Image, name: File) -> Tensor:
        shape, stretch = self.shape, self.stretch
        channels = shape[0] if shape else self.channels
        image = _plain(image, channels, self.bits, name)
        if self.preprocess:
            pixels = self.preprocess(_for_preprocessing(image, channels, name))
            if not shape or pixels.shape == tuple(shape):
                return pixels
            stretch = True  # it keeps the proportions of each image, and a run needs one size
        if shape and image.size != (size := (shape[2], shape[1])):
            bilinear = Image.Resampling.BILINEAR
            image = image.resize(size, bilinear) if stretch else ImageOps.fit(image, size)
        return _as_tensor(image, channels)


def read_image(path: File, shape: Sequence[int] | None = None, bits: int | None = None) -> Tensor:
    """One file as CHW in [0, 1]. With a shape, it is scaled to cover that and cropped."""
    maxima = [brightest_in(path)] if header(path).is_deep else []
    return ImageReader(shape, bit_depth(maxima, bits)).read(path)


def reader_for(
    first: Image.Image, are_grey: bool, bits: int, options: Options, *, has_masks: bool
) -> ImageReader | None:
    """The reader for the size that the user or the model states, if either does."""
    model = options.model
    preprocess = None if options.shape else _own_preprocess(model)
    size = options.shape or getattr(model, "input_shape", None)
    if not size and preprocess:
        size = (
            ImageReader(None, bits, preprocess=preprocess).convert(first, "the first image").shape
        )
    if not size:
        return None
    if len(size) == 2:
        size = (1 if are_grey and takes_grey(model, size) else 3, *size)
    # The model's preprocessing may crop, and masks are never cropped.
    return ImageReader(tuple(size), bits, has_masks, None if has_masks else preprocess)


def _own_preprocess(model: Any) -> Preprocess | None:
    return model.preprocess if isinstance(model, Normalised) else None


def takes_grey(model: Any, size: Sequence[int]) -> bool | None:
    """Whether the model's first convolution or linear layer takes one channel, if it has one."""
    weights = model.parameters() if isinstance(model, nn.Module) else iter(())
    first = next((each for each in weights if each.ndim > 1), None)
    return None if first is None else first.shape[1] in (1, size[0] * size[1])


def _plain(image: Image.Image, channels: int, bits: int, name: File) -> Image.Image:
    """Upright L or RGB; or F in [0, 1] for deep grey, which Pillow would clip to white."""
    if channels not in (1, 3):
        raise InputError(
            f"Image files are read with 1 or 3 channels. For {channels}, use a .npz file."
        )
    if bits < 16 and loses_low_byte(image):
        raise InputError(
            f"{name} has 16-bit colour, of which only the upper 8 bits can be decoded. Save"
            f" {bits}-bit colour images as a uint16 array in a .npz file."
        )
    image = ImageOps.exif_transpose(image)
    if not image.mode.startswith(("I", "F")):
        image = image.convert("RGBA") if image.mode == "P" else image
        return image.convert("L" if channels == 1 else "RGB")
    values = torch.from_numpy(numpy.array(image, numpy.float32))
    if image.mode != "F":
        values = scaled(values, bits, name)
    elif not 0 <= values.min() <= values.max() <= 1:
        raise InputError(
            f"{name} holds floats outside [0, 1], so it is unclear which value is white. Scale"
            " them to [0, 1]."
        )
    return Image.fromarray(values.numpy())


def _for_preprocessing(image: Image.Image, channels: int, name: File) -> Image.Image:
    if max(image.size) > MAX_ASPECT * min(image.size):
        raise InputError(
            f"One side of {name} is more than {MAX_ASPECT} times the other, which is the limit."
        )
    if image.mode != "F":
        return image
    eight_bit = (numpy.asarray(image) * 255).round().astype(numpy.uint8)
    return Image.fromarray(eight_bit).convert("L" if channels == 1 else "RGB")


def _as_tensor(image: Image.Image, channels: int) -> Tensor:
    pixels = torch.from_numpy(numpy.atleast_3d(numpy.array(image))).permute(2, 0, 1)
    pixels = pixels.clamp(0, 1) if image.mode == "F" else pixels / 255
    return pixels.expand(channels, -1, -1).contiguous()


def looks_channels_first(shape: Sequence[int]) -> bool:
    """Whether one image may be (C, H, W). It is not if a later axis is the shortest by itself."""
    channels, height, width = shape
    return channels <= 3 or height == width or channels <= min(height, width)


def has_channels_last(shape: Sequence[int], options: Options) -> bool:
    """Whether an array that holds one image is (H, W, C)."""
    if options.layout:
        return options.layout == "NHWC"
    may_be_last = shape[2] in (1, 3, 4)
    if may_be_last and shape[0] > 4:
        return True
    if not may_be_last and looks_channels_first(shape):
        return False
    wanted = options.shape or getattr(options.model, "input_shape", None)
    for is_last, reading in (False, tuple(shape)), (True, (shape[2], *shape[:2])):
        if wanted and reading[-len(wanted) :] == tuple(wanted):
            return is_last
    raise InputError(
        f"Each image has the shape {size_text(shape)}, and its channels could be first or last."
        f" Say which with {option('layout', 'NHWC')} or --layout NCHW."
    )


def read_size(size: str | int | Sequence[int]) -> tuple[int, ...]:
    """(H, W) or (C, H, W), from numbers or from text like `224`, `360x480` or `1x28x28`."""
    text = str(size) if isinstance(size, str | int) else "x".join(map(str, size))
    parts = re.split(r"\s*[xX,\u00d7]\s*", text.strip())
    if len(parts) > 3 or not all(re.fullmatch(r"[1-9][0-9]{0,8}", part) for part in parts):
        raise InputError(
            f"Write a size as 224, HEIGHTxWIDTH or CHANNELSxHEIGHTxWIDTH, not as {text!r}."
        )
    numbers = tuple(map(int, parts)) * (2 if len(parts) == 1 else 1)
    if numbers[-2] * numbers[-1] > MAX_PIXELS:
        raise InputError(f"The size {text} is more than the limit of {MAX_PIXELS:,} pixels.")
    return numbers


def size_text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))
