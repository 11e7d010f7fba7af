"""The model under test, behind the one interface that evaluation and the attacks call."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from advgen.evaluation.errors import InputError
from advgen.evaluation.tasks.base import Reader, ReaderBlock
from advgen.templates.blocks.outputs import read_scores

Result = TypeVar("Result")
BATCH_PIXELS = 2**19
OUT_OF_MEMORY = "out of memory", "can't allocate memory", "failed to allocate", "alloc_failed"


class PassCounter:
    """A tuned copy of an adapter counts on the same counter."""

    def __init__(self, on_passes: Callable[[int], None]) -> None:
        self.queries, self.passes, self.on_passes = 0, 0, on_passes

    def add(self, images: int, with_gradient: bool) -> None:
        self.queries += images
        self.passes += images * (1 + with_gradient)
        self.on_passes(images * (1 + with_gradient))

    def __deepcopy__(self, memo: Any) -> "PassCounter":
        return self


@contextmanager
def blaming_the_model(where: str = "") -> Iterator[None]:
    """Marks an error as the model's. Every lack of memory becomes the one that shrinks a batch."""
    try:
        yield
    except Exception as error:
        if getattr(error, "__notes__", None):
            raise
        words = str(error).lower()
        is_memory = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if is_memory or any(each in words for each in OUT_OF_MEMORY):
            shortage = torch.OutOfMemoryError(str(error) or "out of memory")
            shortage.add_note(f"The model runs out of memory{where} even on one image:")
            raise shortage from error
        error.add_note(f"The model raised {type(error).__name__}{where}:")
        raise


class ModelAdapter(nn.Module):
    """Calls the user's model as it was given, and counts the images that pass through it."""

    reader: Reader  # set by the probes

    def __init__(self, model: Any, on_passes: Callable[[int], None] = lambda count: None) -> None:
        super().__init__()
        if not callable(model):
            raise InputError(f"the model must be callable, not {type(model).__name__}")
        self.model, self.counter = model, PassCounter(on_passes)
        self.batch_size: int | None = None
        self.operations: frozenset[str] = frozenset()  # of torch, as the probes saw the model call

    def placed(self, images: Tensor) -> Tensor:
        """On the model's device and in its precision."""
        tensors = chain(self.parameters(), self.buffers())
        like = next((each for each in tensors if each.is_floating_point()), images)
        keeps_precision = getattr(self.model, "takes_float32", False)
        return images.to(like.device, torch.float32 if keeps_precision else like.dtype)

    def output(self, images: Tensor) -> Any:
        with blaming_the_model():
            output = self.model(self.placed(images))
        self.counter.add(len(images), images.requires_grad)
        return output

    def read(self, images: Tensor) -> Tensor:
        return self.reader.read(self, images)

    def forward(self, images: Tensor) -> Tensor:
        """What a generated attack is given. It brings its own remedies, as blocks."""
        return self.read(images)

    def scores(self, images: Tensor, blocks: Sequence[ReaderBlock] | None = None) -> Tensor:
        """What an attack sees through these blocks, by default those that its scores need."""
        blocks = self.reader.blocks if blocks is None else blocks
        if not blocks:
            return self.read(images)
        scores = reader_of(blocks)(self, images)
        return scores.flatten(1) if scores.shape[2:] == (1, 1) else scores

    def map_batches(self, images: Tensor, work: Callable[[Tensor], Result]) -> list[Result]:
        size = self.batch_size or 1 + BATCH_PIXELS // images[0, 0].numel()
        while True:
            try:
                # A copy, because some models normalise their input in place.
                return [work(batch.clone()) for batch in images.split(size)]
            except torch.OutOfMemoryError:
                self.batch_size = size = min(size, len(images)) // 2
                if not size:
                    raise

    def in_batches(self, images: Tensor, work: Callable[[Tensor], Tensor]) -> Tensor:
        return torch.cat(self.map_batches(images, lambda batch: work(batch).cpu()))


class WithBlocks(nn.Module):
    """A model with its remedies built in, for an attack in which they cannot be pinned."""

    def __init__(self, model: ModelAdapter, blocks: Sequence[ReaderBlock] | None = None) -> None:
        super().__init__()
        self.model, self.blocks = model, blocks

    def forward(self, images: Tensor) -> Tensor:
        return self.model.scores(images, self.blocks)


def reader_of(blocks: Sequence[ReaderBlock]) -> Callable[[Any, Tensor], Tensor]:
    """As a generated attack has it, if these blocks are pinned in this order."""
    reader: Callable[[Any, Tensor], Tensor] = read_scores
    for block in reversed(blocks):
        reader = partial(block.function, reader=reader, **block.parameters)
    return reader
