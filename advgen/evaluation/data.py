"""Images with their labels, whether in memory or read on demand."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from advgen.evaluation.errors import InputError
from advgen.evaluation.loading.columns import OnDemand, Selection
from advgen.evaluation.loading.datasets import dataset_columns
from advgen.evaluation.loading.normalising import Statistic, statistics, to_pixels

SHARD_PIXELS, SHARD_IMAGES = 2**22, 500
SAMPLED_IMAGES = 64


@dataclass(frozen=True)
class Data:
    """`x` and `y` have a length, and give tensors when sliced or indexed with a tensor."""

    x: Any
    y: Any = None
    names: Sequence[str] | None = None  # relative paths, with forward slashes
    tags: Sequence[frozenset[str]] | None = None
    class_names: Sequence[str] | None = None  # what the labels were matched to
    notes: Sequence[str] = ()  # what reading assumed or changed, for the report

    def __len__(self) -> int:
        return len(self.x)

    def select(self, index: Tensor) -> "Data":
        def pick(items: Sequence[Any] | None) -> list[Any] | None:
            return None if items is None else [items[each] for each in index.tolist()]

        y = None if self.y is None else Selection(self.y, index)
        x = Selection(self.x, index)
        return replace(self, x=x, y=y, names=pick(self.names), tags=pick(self.tags))

    def shards(self) -> Iterator[Tensor]:
        """Indices of as many images as are held in memory at once."""
        return iter(torch.arange(len(self), device="cpu").split(self.shard_size()))

    def shard_size(self) -> int:
        return min(SHARD_IMAGES, max(1, SHARD_PIXELS // self.x[0][0].numel()))

    def samples(self, size: int) -> list[Tensor]:
        """Shards that each take every so many images, and so are each like the whole."""
        count = -(-len(self) // size)
        return [torch.arange(first, len(self), count, device="cpu") for first in range(count)]

    def images(self, index: Tensor) -> Tensor:
        return checked_images(self.x[index])

    def labels(self, index: Tensor) -> Tensor | None:
        """As (N, H, W): a class label is a one-pixel label map."""
        if self.y is None:
            return None
        y = _checked_labels(self.y[index])
        return y.cpu().long().reshape(len(y), *(y.shape[-2:] if y.ndim > 2 else (1, 1)))

    def fingerprints(self) -> list[bytes]:
        images = (image for index in self.shards() for image in self.images(index).cpu())
        return [hashlib.sha256(image.contiguous().numpy()).digest() for image in images]


def as_data(
    x: Any,
    y: Any = None,
    tags: Sequence[Any] | None = None,
    *,
    class_names: Sequence[str] | None = None,
    mean: Statistic | None = None,
    std: Statistic | None = None,
    is_normalised: bool | None = None,
) -> Data:
    """From tensors, arrays, a torch Dataset or a DataLoader.

    A tag is a string or a collection of strings for each image. A data set that names its classes
    is matched to `class_names`. With `mean` and `std`, normalised images are turned back into
    pixels; unless `is_normalised` says so, they are those that leave [0, 1].
    """
    if isinstance(x, Dataset | DataLoader):
        images, labels, notes = dataset_columns(x, class_names)
        data = Data(images, labels, notes=notes)
    else:
        data = x if isinstance(x, Data) else Data(_tensor(x, "x"))
    if y is not None:
        data = replace(data, y=_tensor(y, "y"))
    if tags is not None:
        data = replace(data, tags=tag_sets(tags))
    if not len(data):
        raise InputError("there are no images")
    for name, column in ("labels", data.y), ("tags", data.tags):
        if column is not None and len(column) != len(data):
            raise InputError(f"there are {len(data)} images, but {len(column)} {name}")
    if mean is not None or std is not None or is_normalised:
        data = _in_pixels(data, *statistics(mean, std), is_normalised)
    checked_images(data.x[:1])
    if data.y is not None:
        _checked_labels(data.y if isinstance(data.y, Tensor) else data.y[:1])
    return data


def tag_sets(tags: Sequence[Any]) -> list[frozenset[str]]:
    return [frozenset([each] if isinstance(each, str) else each) for each in tags]


def _in_pixels(data: Data, mean: Tensor, std: Tensor, is_normalised: bool | None) -> Data:
    x, first = data.x, data.x[:1]
    if first.ndim != 4 or not first.is_floating_point():
        return data  # to be refused for that
    if is_normalised is None:
        step = max(1, len(x) // SAMPLED_IMAGES)
        sample = [x] if isinstance(x, Tensor) else (x[n] for n in range(0, len(x), step))
        is_normalised = any(each.min() < 0 or each.max() > 1 for each in sample)
    if not is_normalised:
        return data
    pixels = OnDemand(len(x), lambda number: to_pixels(x[number], mean, std))
    note = "The images were normalised. That was undone: eps and all images are in pixel units."
    return replace(data, x=pixels, notes=[*data.notes, note])


def _checked_labels(y: Tensor) -> Tensor:
    if y.ndim in (2, 4) and y.shape[1] > 1:
        raise InputError(
            "y has several values for each image: for one-hot labels, pass y.argmax(1)"
        )
    if y.is_floating_point() and (y != y.round()).any():
        raise InputError("y must hold class indices, but has fractions")
    return y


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
            fix = "they look normalised: declare the mean and std that were applied"
        raise InputError(f"images must lie in [0, 1], but span [{low:.3g}, {high:.3g}]; {fix}")
    return x.float()
