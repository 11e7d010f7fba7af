"""Images with their labels, and the columns that keep them out of memory until they are used."""

import hashlib
import tempfile
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from advgen.evaluation.errors import InputError

SHARD_PIXELS, SHARD_IMAGES = 2**22, 500


@dataclass(frozen=True)
class Assumption:
    """A reading of the labels that is right only for a model with one of these class counts."""

    class_counts: Collection[int]
    reading: str
    fix: str


@dataclass(frozen=True)
class Data:
    """`x` and `y` have a length, and give tensors when sliced or indexed with a tensor."""

    x: Any
    y: Any = None
    names: Sequence[str] | None = None  # relative paths, with forward slashes
    tags: Sequence[frozenset[str]] | None = None
    class_names: Sequence[str] | None = None  # what the labels were matched to
    notes: Sequence[str] = ()  # what reading assumed or changed, for the report
    assumption: Assumption | None = None
    has_own_order: bool = False  # `class_names` came with the data, and not from the model

    def __len__(self) -> int:
        return len(self.x)

    def check_class_count(self, classes: int | None) -> None:
        """Stop if the model's number of classes contradicts how the labels were read."""
        assumed = self.assumption
        if assumed and classes and classes not in assumed.class_counts:
            raise InputError(
                f"{assumed.reading}, but the model has {classes} classes, so that cannot be"
                f" trusted. {assumed.fix}"
            )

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
        """Shards of at most `size` images, each spread evenly over the whole data."""
        count = -(-len(self) // size)
        return [torch.arange(first, len(self), count, device="cpu") for first in range(count)]

    def images(self, index: Tensor) -> Tensor:
        return checked_images(self.x[index])

    def labels(self, index: Tensor) -> Tensor | None:
        """As (N, H, W): a class label is a one-pixel label map."""
        if self.y is None:
            return None
        y = checked_labels(self.y[index])
        return y.cpu().long().reshape(len(y), *(y.shape[-2:] if y.ndim > 2 else (1, 1)))

    def fingerprints(self) -> list[bytes]:
        images = (image for index in self.shards() for image in self.images(index).cpu())
        return [hashlib.sha256(image.contiguous().numpy()).digest() for image in images]


def checked_images(x: Tensor) -> Tensor:
    """The images as float32, if they are a batch of pixels in [0, 1]."""
    if x.ndim != 4:
        raise InputError(
            f"The images must have the shape (N, C, H, W), not {tuple(x.shape)}. For one image"
            " pass x[None], and for grey images without a channel axis pass x[:, None]."
        )
    if not x.is_floating_point():
        raise InputError(
            f"The images must be floats in [0, 1], not {x.dtype}. For 8-bit images, pass x / 255."
        )
    low, high = (float(each) for each in x.aminmax())
    if not 0 <= low <= high <= 1:
        if not x.isfinite().all():
            raise InputError("The images hold NaN or infinite values.")
        if low >= 0 and high > 4:
            fix = "If they are 8-bit values, divide them by 255."
        else:
            fix = "They look normalised, so give the mean and std that were applied to them."
        raise InputError(f"The images must lie in [0, 1], but span [{low:.3g}, {high:.3g}]. {fix}")
    return x.float()


def checked_labels(y: Tensor) -> Tensor:
    if y.ndim in (2, 4) and y.shape[1] > 1:
        raise InputError(
            "y has several values for each image, but must have the shape (N,) or (N, H, W)."
            " For one-hot labels, pass y.argmax(1)."
        )
    if y.is_floating_point() and (y != y.round()).any():
        raise InputError("y must hold class indices, but it has fractions.")
    return y


def tag_sets(tags: Sequence[Any]) -> list[frozenset[str]]:
    return [frozenset([each] if isinstance(each, str) else each) for each in tags]


class OnDemand:
    """Items that are read only when they are asked for."""

    def __init__(self, count: int, read: Callable[[int], Tensor]) -> None:
        self.count, self.read = count, read

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, which: Any) -> Tensor:
        numbers = range(self.count)
        if isinstance(which, Tensor):
            which = (which.nonzero()[:, 0] if which.dtype == torch.bool else which).tolist()
        if not isinstance(which, slice | list):
            return self.read(numbers[which])
        chosen = numbers[which] if isinstance(which, slice) else [numbers[each] for each in which]
        return torch.stack([*map(self.read, chosen)]) if chosen else self.read(0)[None][:0]


class Selection:
    """Some rows of a tensor, or of anything indexed like one, without a copy."""

    def __init__(self, source: Any, index: Tensor) -> None:
        self.source, self.index = source, index

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, which: Any) -> Tensor:
        index = self.index[which.cpu() if isinstance(which, Tensor) else which]
        return self.source[index] if index.ndim else self.source[index[None]][0]


class Spool:
    """Arrays of one shape and type in a temporary file, for sources that cannot jump to a row."""

    def __init__(self, shape: tuple[int, ...], dtype: numpy.dtype[Any]) -> None:
        self.shape, self.dtype = shape, dtype
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self.file.close)

    def __getitem__(self, number: int) -> NDArray[Any]:
        row = numpy.empty(self.shape, self.dtype)
        self.file.seek(number * row.nbytes)
        self.file.readinto(row.data)
        return row
