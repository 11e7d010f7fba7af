"""Image files as tensors."""

import os
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy
import torch
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from advgen.evaluation.errors import InputError
from advgen.evaluation.loading.common import explained

MAX_PIXELS = 80_000_000
MAX_ASPECT = 100  # scaling the shorter side of a sliver up makes a huge image
# Pillow goes by content, and would hand PostScript in a file called .png to an interpreter.
FORMATS = ("PNG", "JPEG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF", "JPEG2000")

File = str | os.PathLike[str]
Preprocess = Callable[[Image.Image], Tensor]  # from an 8-bit image to CHW in [0, 1]


@contextmanager
def opened(path: File) -> Iterator[Image.Image]:
    """With only the header read."""
    too_large = InputError(f"{path} has more than the limit of {MAX_PIXELS:,} pixels")
    with explained(f"cannot read the image {path}"), warnings.catch_warnings():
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
                f"cannot read the image {path}: it is damaged, or none of {', '.join(FORMATS)}"
            ) from error


def header(path: File) -> tuple[bool, int, int]:
    """Whether the image is grey, and its height and width when upright."""
    with opened(path) as image:
        # Asking a PNG without EXIF in its header would decode it, and TIFF turns its own size.
        has_exif = "exif" in image.info and image.format != "TIFF"
        is_turned = has_exif and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        width, height = image.size[::-1] if is_turned else image.size
        return Image.getmodebase(image.mode) == "L", height, width


def read_image(
    path: File,
    shape: Sequence[int] | None = None,
    *,
    stretch: bool = False,
    preprocess: Preprocess | None = None,
) -> Tensor:
    """As CHW in [0, 1]; with a shape, scaled to cover it and cropped at the centre, or stretched.

    A model's own `preprocess` takes the place of that.
    """
    channels = shape[0] if shape else 3
    with opened(path) as file:
        image = _plain(ImageOps.exif_transpose(file), channels, path)
    if preprocess:
        if max(image.size) > MAX_ASPECT * min(image.size):
            raise InputError(f"one side of {path} is over {MAX_ASPECT} times the other, the limit")
        if image.mode == "F":
            eight_bit = (numpy.asarray(image) * 255).round().astype(numpy.uint8)
            image = _plain(Image.fromarray(eight_bit), channels, path)
        pixels = preprocess(image)
        if not shape or pixels.shape == tuple(shape):
            return pixels
        stretch = True  # it keeps the proportions of each image, and a run needs one size
    if shape and image.size != (size := (shape[2], shape[1])):
        image = (
            image.resize(size, Image.Resampling.BILINEAR) if stretch else ImageOps.fit(image, size)
        )
    return _as_tensor(image, channels)


def from_pillow(image: Image.Image) -> Tensor:
    """With one channel if it is grey, and otherwise three."""
    channels = 1 if Image.getmodebase(image.mode) == "L" else 3
    return _as_tensor(_plain(image, channels, "an image"), channels)


def _plain(image: Image.Image, channels: int, name: File) -> Image.Image:
    """L or RGB; or F in [0, 1] for deep grey, which Pillow's conversion would clip to white."""
    if channels not in (1, 3):
        raise InputError(f"image files give 1 or 3 channels, not {channels}: use a .npz file")
    if not image.mode.startswith(("I", "F")):
        image = image.convert("RGBA") if image.mode == "P" else image
        return image.convert("L" if channels == 1 else "RGB")
    values = numpy.asarray(image, numpy.float32) / (1 if image.mode == "F" else 65535)
    if not 0 <= values.min() <= values.max() <= 1:
        raise InputError(f"{name} is neither 16-bit nor floats in [0, 1], so its white is unknown")
    return Image.fromarray(values)


def _as_tensor(image: Image.Image, channels: int) -> Tensor:
    pixels = torch.from_numpy(numpy.atleast_3d(numpy.array(image))).permute(2, 0, 1)
    pixels = pixels.clamp(0, 1) if image.mode == "F" else pixels / 255
    return pixels.expand(channels, -1, -1).contiguous()


def read_size(size: str | int | Sequence[int]) -> tuple[int, ...]:
    """(H, W) or (C, H, W), from numbers or from text like `224`, `360x480` or `1x28x28`."""
    text = str(size) if isinstance(size, str | int) else "x".join(map(str, size))
    parts = re.split(r"\s*[xX,\u00d7]\s*", text.strip())
    if len(parts) > 3 or not all(re.fullmatch(r"[1-9][0-9]{0,8}", part) for part in parts):
        raise InputError(f"a size is 224, HEIGHTxWIDTH or CHANNELSxHEIGHTxWIDTH, not {text!r}")
    numbers = tuple(map(int, parts)) * (2 if len(parts) == 1 else 1)
    if numbers[-2] * numbers[-1] > MAX_PIXELS:
        raise InputError(f"the size {text} is more than the limit of {MAX_PIXELS:,} pixels")
    return numbers


def size_text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))
