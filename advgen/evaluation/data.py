"""Images with their labels, whether in memory or read on demand."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from advgen.evaluation.errors import InputError

SHARD_PIXELS = 2**22


class Selection:
    """Some rows of a tensor, or of anything indexed like one, without a copy."""

    def __init__(self, source: Any, index: Tensor) -> None:
        self.source, self.index = source, index

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, which: Any) -> Tensor:
        index = self.index[which]
        return self.source[index] if index.ndim else self.source[index[None]][0]


@dataclass(frozen=True)
class Data:
    """`x` and `y` have a length, and give tensors when sliced or indexed with a tensor."""

    x: Any
    y: Any = None
    names: Sequence[str] | None = None  # relative paths, with forward slashes
    tags: Sequence[frozenset[str]] | None = None

    def __len__(self) -> int:
        return len(self.x)

    def select(self, index: Tensor) -> "Data":
        def pick(items: Sequence[Any] | None) -> list[Any] | None:
            return None if items is None else [items[each] for each in index.tolist()]

        y = None if self.y is None else Selection(self.y, index)
        return Data(Selection(self.x, index), y, pick(self.names), pick(self.tags))

    def shards(self) -> Iterator[Tensor]:
        """Indices of as many images as are held in memory at once."""
        size = max(1, SHARD_PIXELS // self.x[0][0].numel())
        return iter(torch.arange(len(self), device="cpu").split(size))

    def images(self, index: Tensor) -> Tensor:
        return checked_images(self.x[index])

    def labels(self, index: Tensor) -> Tensor | None:
        """As (N, H, W): a class label is a one-pixel label map."""
        if self.y is None:
            return None
        y = self.y[index]
        return y.cpu().long().reshape(len(y), *(y.shape[-2:] if y.ndim > 2 else (1, 1)))

    def fingerprints(self) -> list[bytes]:
        images = (image for index in self.shards() for image in self.images(index).cpu())
        return [hashlib.sha256(image.contiguous().numpy()).digest() for image in images]


def as_data(x: Any, y: Any = None, tags: Sequence[Any] | None = None) -> Data:
    """From tensors or arrays; a tag is a string or a collection of strings for each image."""
    data = (
        x if isinstance(x, Data) else Data(_tensor(x, "x"), None if y is None else _tensor(y, "y"))
    )
    if tags is not None:
        data = replace(data, tags=[frozenset([t] if isinstance(t, str) else t) for t in tags])
    if not len(data):
        raise InputError("there are no images")
    if isinstance(data.x, Tensor):
        checked_images(data.x[:1])
    for name, column in ("labels", data.y), ("tags", data.tags):
        if column is not None and len(column) != len(data):
            raise InputError(f"there are {len(data)} images, but {len(column)} {name}")
    if isinstance(data.y, Tensor):
        if data.y.ndim == 2 and data.y.shape[1] > 1:
            raise InputError(
                "y has several values for each image: for one-hot labels, pass y.argmax(1)"
            )
        if data.y.is_floating_point() and (data.y != data.y.round()).any():
            raise InputError("y must hold class indices, but has fractions")
    return data


def _tensor(values: Any, name: str) -> Tensor:
    try:
        tensor = values if isinstance(values, Tensor) else torch.as_tensor(values, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"{name} must be a tensor or an array, not {type(values).__name__}"
        ) from error
    if not tensor.ndim:
        raise InputError(f"{name} must have a first axis with one entry for each image")
    return tensor.detach()


def checked_images(x: Tensor) -> Tensor:
    if x.ndim != 4:
        raise InputError(f"images must have the shape (N, C, H, W), not {tuple(x.shape)}")
    if not x.is_floating_point():
        raise InputError(f"images must be floats in [0, 1], not {x.dtype}: pass x / 255")
    low, high = (float(each) for each in x.aminmax())
    if not 0 <= low <= high <= 1:
        if not x.isfinite().all():
            raise InputError("the images hold NaN or infinite values")
        if low >= 0 and high > 4:
            fix = "divide them by 255"
        else:
            fix = "they look normalised: undo that, and let the model apply mean and std"
        raise InputError(f"images must lie in [0, 1], but span [{low:.3g}, {high:.3g}]; {fix}")
    return x.float()
