"""Stand-ins for a tensor with one row for each image, which keep the rows out of memory."""

import tempfile
import weakref
from collections.abc import Callable
from typing import Any

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor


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
