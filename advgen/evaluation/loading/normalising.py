"""A declared mean and std, which keep eps in pixel units."""

import math
import re
from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from advgen.evaluation.errors import InputError
from advgen.evaluation.loading.images import Preprocess

Statistic = str | float | Sequence[float] | Tensor  # text is `0.5`, `0.5,0.4,0.4` or `1/255`


class Normalised(nn.Module):
    """A network that takes images in [0, 1], so that eps is in pixel units."""

    mean: Tensor
    std: Tensor
    input_shape: Sequence[int] | None
    class_names: Sequence[str] | None
    preprocess: Preprocess | None

    def __init__(
        self, network: Any, mean: Statistic | None, std: Statistic | None, *, bgr: bool = False
    ) -> None:
        super().__init__()
        self.network, self.bgr = network, bgr
        for name in "input_shape", "class_names":
            setattr(self, name, getattr(network, name, None))
        self.preprocess = None
        is_module = isinstance(network, nn.Module)
        like = next(chain(network.parameters(), network.buffers()), None) if is_module else None
        for name, values in zip(("mean", "std"), statistics(mean, std), strict=True):
            if like is None:  # a buffer would claim a device for a network that has none
                setattr(self, name, values)
            else:
                self.register_buffer(name, values.to(like.device))

    def forward(self, images: Tensor) -> Any:
        images = (images - self.mean.to(images)) / self.std.to(images)
        return self.network(images.flip(1) if self.bgr else images)


def normalised(model: Any, mean: Statistic | None, std: Statistic | None) -> Any:
    """The model as one that takes pixels. What is declared replaces what a hub says."""
    if mean is None and std is None:
        return model
    if not isinstance(model, Normalised):
        return Normalised(model, mean, std)
    again = Normalised(model.network, mean, std, bgr=model.bgr)
    for name in "input_shape", "class_names", "preprocess":
        setattr(again, name, getattr(model, name))
    return again


def statistics(mean: Statistic | None, std: Statistic | None) -> tuple[Tensor, Tensor]:
    """Each as (C, 1, 1)."""
    if mean is None or std is None:
        raise InputError("mean and std go together: give both")
    means, stds = _numbers(mean, "mean"), _numbers(std, "std")
    if len(means) != len(stds) and 1 not in (len(means), len(stds)):
        raise InputError(f"mean has {len(means)} values, but std has {len(stds)}")
    if min(stds) <= 0:
        raise InputError(f"std must be positive, not {stds}")
    if max(means) > 1 or max(stds) > 2:
        raise InputError(
            f"mean and std are for images in [0, 1], but {means} and {stds} look like 0 to 255:"
            " divide both by 255"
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
        raise InputError(f"{name} is a number, or one for each channel, not {values!r}")
    return numbers


def to_pixels(images: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    """Undo a normalisation, of one image or of several."""
    if max(len(mean), len(std)) not in (1, images.shape[-3]):
        raise InputError(f"mean and std do not fit images of {images.shape[-3]} channels")
    pixels = images.float() * std.to(images.device) + mean.to(images.device)
    low, high = (float(each) for each in pixels.aminmax())
    if not -0.005 <= low <= high <= 1.005:  # half precision and rounded constants miss by less
        raise InputError(
            f"with mean and std undone the images span [{low:.3g}, {high:.3g}], not [0, 1]: they"
            " were normalised with other values, or still need dividing by 255"
        )
    return pixels.clamp(0, 1)
