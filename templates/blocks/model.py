"""The only path to a network: it counts passes, and enforces the limits on them."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from advgen.templates.blocks.outputs import Reader
from advgen.templates.blocks.rows import Kind, Rows

Network = Any  # a module, or any callable from images to what a reader can read


CPU_BATCH_PIXELS = 2**19  # in one pass, unless `batch_size` says otherwise
ACCELERATOR_BATCH_PIXELS = 2**23
UNREACHABLE = 2**53  # a count that no run gets to


def plain_number(name: str, value: Any) -> float:
    """A Python number for an argument that may have come from NumPy or torch."""
    try:
        number = float(value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        number = math.nan
    if not number >= 0:
        raise ValueError(f"{name} must be one number that is not negative, not {value!r:.60}")
    return number


def forked_rng() -> AbstractContextManager[None]:
    """Restores the random state of the CPU and of every accelerator at its end."""
    accelerator = torch.accelerator.current_accelerator() or torch.device("cuda")
    devices = range(torch.accelerator.device_count())
    return torch.random.fork_rng(devices, device_type=accelerator.type)


@contextmanager
def borrowed(seed: int, *networks: Any) -> Iterator[None]:
    """Run in eval mode under a private seed, then leave modes and random state as they were."""
    modules = nn.ModuleList(each for each in networks if isinstance(each, nn.Module)).modules()
    modes = {module: module.training for module in modules}
    with forked_rng():
        try:
            torch.manual_seed(int(seed) % 2**64)
            for module in modes:
                module.training = False
            with torch.inference_mode(False), torch.no_grad():
                yield
        finally:
            for module, training in modes.items():
                module.training = training


class Model:
    """The only path to the network: it counts passes and splits the work to fit in memory."""

    max_queries = max_passes = math.inf  # for each image

    def __init__(self, network: Any, x: Any, *, reader: Any, batch_size: int = 0) -> None:
        like = next(network.parameters(), x[:1]) if isinstance(network, nn.Module) else x[:1]
        self.network, self.reader, self.like = network, reader, like.new_empty(0)
        pixels = CPU_BATCH_PIXELS if like.is_cpu else ACCELERATOR_BATCH_PIXELS
        self.batch_size = int(
            plain_number("batch_size", batch_size) or 1 + pixels // x[0][0].numel()
        )
        self.queries, self.passes = like.new_zeros(2, len(x), dtype=torch.long)
        self.outputs = 0  # the number of scores for a pixel, once the network has been asked

    def __call__(self, images: Tensor, index: Tensor) -> Tensor:
        scores: Tensor = self.reader(self.network, images.to(self.like, copy=True))
        self.outputs, ones = scores.shape[1], torch.ones_like(index)
        self.queries.index_add_(0, index, ones)
        self.passes.index_add_(0, index, ones, alpha=1 + images.requires_grad)
        return scores

    def in_chunks(self, work: Callable[[Rows], Kind], rows: Rows) -> list[Kind]:
        """The results of some work on one batch after another. Batches shrink to fit in memory."""
        parts, start, count = [], 0, len(rows.index)
        while start < count:
            try:
                size = self.batch_size
                parts.append(work(rows if size >= count else rows[start : start + size]))
                start += size
            except torch.OutOfMemoryError:
                self.batch_size = min(self.batch_size, count) // 2
                if not self.batch_size:
                    raise
        return parts

    def read(self, rows: Rows, summary: Callable[[Tensor], Tensor] = Tensor.detach) -> Tensor:
        """The scores for the images `rows.x`, or a summary of them."""
        return torch.cat(self.in_chunks(lambda some: summary(self(some.x, some.index)), rows))

    def left(self) -> float:
        """What the image that has spent the most can still spend."""
        return math.inf

    def schedule(self, steps: int) -> Iterator[float]:
        """An optimiser's progress, from 0 towards 1, at each of its steps."""
        return (step / steps for step in range(int(steps)))


class BudgetSpent(Exception):
    """The next call would pass the limit, so it was not made."""


def whole_limit(name: str, value: Any) -> float:
    """A limit that no run could reach is no limit, and would overflow the counters."""
    limit = plain_number(name, value)
    if limit < 1:
        raise ValueError(f"{name} must be at least 1, not {limit:g}")
    return int(limit) if limit < UNREACHABLE else math.inf


class LimitedModel(Model):
    """A model that never lets an image's queries or passes exceed their limit."""

    def __init__(
        self,
        network: Any,
        x: Any,
        *,
        reader: Reader,
        batch_size: int = 0,
        queries: float = math.inf,
        passes: float = math.inf,
    ) -> None:
        super().__init__(network, x, reader=reader, batch_size=batch_size)
        self.max_queries = whole_limit("queries", queries)
        self.max_passes = whole_limit("passes", passes)

    def __call__(self, images: Tensor, index: Tensor) -> Tensor:
        asked = index.bincount(minlength=len(self.queries))
        over = self.passes + asked * (1 + images.requires_grad) > self.max_passes
        if (over | (self.queries + asked > self.max_queries)).any():
            raise BudgetSpent
        return super().__call__(images, index)

    def left(self) -> float:
        queries, passes = int(self.queries.max()), int(self.passes.max())
        return min(self.max_queries - queries, self.max_passes - passes)

    def schedule(self, steps: int) -> Iterator[float]:
        """Progress that reaches its end with the budget, leaving one pass to score the result."""
        at_start = left = self.left()
        cost = 1.0
        for step in range(int(steps)):
            if left <= cost:
                return
            yield max(step / steps, 1 - left / at_start)
            cost, left = max(cost, left - self.left()), self.left()
