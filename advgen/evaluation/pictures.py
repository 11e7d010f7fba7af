"""Tensors as pictures."""

import io

from PIL import Image
from torch import Tensor

Panel = tuple[str, Image.Image]  # with its caption


def as_picture(image: Tensor) -> Image.Image:
    channels = image[:3] if len(image) >= 3 else image[:1].expand(3, -1, -1)
    return Image.fromarray((channels * 255).round().clamp(0, 255).byte().permute(1, 2, 0).numpy())


def as_png(picture: Image.Image) -> bytes:
    file = io.BytesIO()
    picture.save(file, "PNG")
    return file.getvalue()
