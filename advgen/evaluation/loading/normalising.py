"""A declared mean and std, which keep eps in pixel units."""

import math
import re
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from advgen.evaluation.errors import InputError

Statistic = str | float | Sequence[float] | Tensor  # text is `0.5`, `0.5,0.4,0.4` or `1/255`
Preprocess = Callable[[Image.Image], Tensor]  # from an 8-bit image to CHW in [0, 1]

# What a model may say about its data.
DESCRIPTION = "input_shape", "class_names", "num_classes", "mask_ids"


class Normalised(nn.Module):
    """A network that takes images in [0, 1], so that eps is in pixel units."""

    # In half precision, rounding pixels before they are normalised would change the perturbation.
    takes_float32 = True

    mean: Tensor
    std: Tensor
    input_shape: Sequence[int] | None
    class_names: Sequence[str] | None
    num_classes: int | None
    mask_ids: str | None
    preprocess: Preprocess | None

    def __init__(
        self, network: Any, mean: Statistic | None, std: Statistic | None, *, bgr: bool = False
    ) -> None:
        super().__init__()
        self.network, self.bgr = network, bgr
        for name in DESCRIPTION:
            setattr(self, name, getattr(network, name, None))
        self.preprocess = None
        like = _first_tensor(network)
        for name, values in zip(("mean", "std"), statistics(mean, std), strict=True):
            if like is None:  # a buffer would claim a device for a network that has none
                setattr(self, name, values)
            else:
                self.register_buffer(name, values.to(like.device))
        if like is not None and like.dtype in (torch.float16, torch.bfloat16):
            # A generated attack gives images the dtype of the first parameter, which this is.
            empty = like.new_empty(0, dtype=torch.float32)
            self.input_like = nn.Parameter(empty, requires_grad=False)

    def forward(self, images: Tensor) -> Any:
        like = _first_tensor(self.network)
        dtype = like.dtype if like is not None and like.is_floating_point() else images.dtype
        pixels = images.to(torch.promote_types(dtype, torch.float32))
        inputs = ((pixels - self.mean.to(pixels)) / self.std.to(pixels)).to(dtype)
        return self.network(inputs.flip(1) if self.bgr else inputs)


def _first_tensor(network: Any) -> Tensor | None:
    if not isinstance(network, nn.Module):
        return None
    return next(chain(network.parameters(), network.buffers()), None)


def normalised(model: Any, mean: Statistic | None, std: Statistic | None) -> Any:
    """The model as one that takes pixels. What is declared replaces what a hub says."""
    if mean is None and std is None:
        return model
    if not isinstance(model, Normalised):
        return Normalised(model, mean, std)
    again = Normalised(model.network, mean, std, bgr=model.bgr)
    for name in *DESCRIPTION, "preprocess":
        setattr(again, name, getattr(model, name))
    return again


def statistics(mean: Statistic | None, std: Statistic | None) -> tuple[Tensor, Tensor]:
    """The mean and the std, each with the shape (C, 1, 1)."""
    if mean is None or std is None:
        raise InputError("The mean and the std go together, so give both.")
    means, stds = _numbers(mean, "mean"), _numbers(std, "std")
    if len(means) != len(stds) and 1 not in (len(means), len(stds)):
        raise InputError(f"The mean has {len(means)} values, but the std has {len(stds)}.")
    if min(stds) <= 0:
        raise InputError(f"The std must be positive, not {stds}.")
    if max(means) > 1 or max(stds) > 2:
        raise InputError(
            f"The mean {means} and the std {stds} look like values for images from 0 to 255."
            " Images here lie in [0, 1], so divide both by 255."
        )
    first, second = (torch.tensor(each, device="cpu").view(-1, 1, 1) for each in (means, stds))
    return first, second


def _numbers(values: Any, name: str) -> list[float]:
    try:
        if isinstance(values, str):
            parts = [each.partition("/") for each in re.split(r"[\s,]+", values.strip("[]() "))]
            values = [float(top) / float(bottom or 1) for top, _, bottom in parts]
        numbers = torch.as_tensor(values, dtype=torch.float64, device="cpu").flatten().tolist()
    except (TypeError, ValueError, ZeroDivisionError):
        numbers = []
    if not numbers or not all(map(math.isfinite, numbers)):
        raise InputError(
            f"The {name} must be a number, or one number for each channel, not {values!r}."
        )
    return numbers


def to_pixels(images: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    """Undo a normalisation, of one image or of several."""
    if max(len(mean), len(std)) not in (1, images.shape[-3]):
        raise InputError(
            f"The images have {images.shape[-3]} channels, so the mean and the std must have that"
            " many values, or one."
        )
    pixels = images.float() * std.to(images.device) + mean.to(images.device)
    low, high = (float(each) for each in pixels.aminmax())
    if not -0.005 <= low <= high <= 1.005:  # half precision and rounded constants miss by less
        raise InputError(
            f"After undoing the mean and the std, the images span [{low:.3g}, {high:.3g}] instead"
            " of [0, 1]. Either they were normalised with other values, or they still need"
            " dividing by 255."
        )
    return pixels.clamp(0, 1)
