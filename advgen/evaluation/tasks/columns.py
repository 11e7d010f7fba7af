"""Named tensors that have a row for each image."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


class Columns(dict[str, Tensor]):
    """Labels and predictions have this form. Only their task knows what the names mean."""

    def rows(self, which: Any) -> "Columns":
        return Columns({name: column[which] for name, column in self.items()})

    def put(self, which: Tensor, other: "Columns") -> None:
        for name, column in self.items():
            column[which] = other[name]

    def clone(self) -> "Columns":
        return Columns({name: column.clone() for name, column in self.items()})

    def having(self, **columns: Tensor) -> "Columns":
        return Columns(self | columns)

    @staticmethod
    def joined(batches: Sequence["Columns"]) -> "Columns":
        return Columns({name: torch.cat([each[name] for each in batches]) for name in batches[0]})
