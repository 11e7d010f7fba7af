"""The processes that share a run. Only the first writes; all end with the whole result."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from torch import distributed

from advgen.evaluation.errors import InputError
from advgen.evaluation.runs.shard_result import ShardResult

PATIENCE = timedelta(days=7)  # one process may wait for the whole of another's shard


@dataclass(frozen=True)
class ProcessGroup:
    rank: int = 0
    size: int = 1

    @classmethod
    def of(cls, is_distributed: bool) -> "ProcessGroup":
        if not is_distributed:
            return cls()
        if not distributed.is_initialized():
            raise InputError("a distributed run needs torch.distributed.init_process_group first")
        return cls(distributed.get_rank(), distributed.get_world_size())

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def from_all(self, value: Any) -> list[Any]:
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values

    def from_first(self, value: Any) -> Any:
        return self.from_all(value if self.is_first else None)[0]

    def results_from_all(self, mine: ShardResult | None) -> list[ShardResult | None]:
        if self.size == 1:
            return [mine]
        gathered = self.from_all(mine and mine.to_bytes())
        return [each and ShardResult.from_bytes(each) for each in gathered]


@contextmanager
def under_torchrun() -> Iterator[ProcessGroup]:
    """Joins the other processes, if torchrun started any. Gloo serves CPUs and GPUs alike."""
    if int(os.environ.get("WORLD_SIZE", 1)) < 2 or "RANK" not in os.environ:
        yield ProcessGroup()
        return
    distributed.init_process_group("gloo", timeout=PATIENCE)
    try:
        yield ProcessGroup.of(True)
    finally:
        distributed.destroy_process_group()
