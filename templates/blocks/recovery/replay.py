"""Showing a bridge the inside of a TorchScript program, which calls no Python."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from advgen.templates.blocks.outputs import Reader
from advgen.templates.blocks.recovery.bridge import call_bridged
from advgen.templates.blocks.recovery.quantisation import QuantisedBridge
from advgen.templates.blocks.recovery.wrapping import (
    as_float,
    called_through,
    tensors_in,
    with_gradient_of,
    with_tensors,
)


def replayed_twin(network: Any, images: Tensor, *, reader: Reader) -> Tensor:
    """As `float_twin`, on a replay of the kernels that the network has just run."""
    return reader(called_through(call_replayed, network), images)


def call_replayed(network: Any, images: Tensor) -> Any:
    if not (images.requires_grad and torch.is_grad_enabled()):
        return network(images)
    recorded = images.clone()
    # An optimised program may fuse kernels, and the tape would miss those.
    with KernelTape() as tape, torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
        output = network(recorded)
    twins = call_bridged(QuantisedBridge, partial(tape.replay, recorded, output), images)
    remaining = iter(tensors_in(twins))

    def joined(real: Tensor) -> Tensor:
        twin = next(remaining)
        return with_gradient_of(twin, as_float(real)) if twin.requires_grad else real

    return with_tensors(joined, output)


class KernelTape(TorchDispatchMode):
    """Holds every tensor that it has seen, so their ids stay theirs."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, Any, Any, Tensor | None, Any]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # The replay must find a tensor as it was, if this call changes it in place.
        before = (
            args[0].clone() if func._schema.is_mutable and isinstance(args[0], Tensor) else None
        )
        result = func(*args, **kwargs or {})
        # Noise is not drawn again, since the replay has to give the same values.
        if torch.Tag.nondeterministic_seeded not in func.tags:
            self.calls.append((func, args, kwargs or {}, before, result))
        return result

    def replay(self, recorded: Tensor, output: Any, images: Tensor) -> Any:
        """The output again, from `images` in the place of the equal, recorded ones."""
        again = {id(recorded): images}

        def renewed(values: Any) -> Any:
            return with_tensors(lambda each: again.get(id(each), each), values)

        for func, args, kwargs, before, result in self.calls:
            if any(id(each) in again for each in tensors_in((args, kwargs))):
                if before is not None:
                    again.setdefault(id(args[0]), before)
                new = func(*renewed(args), **renewed(kwargs))
                again |= zip(map(id, tensors_in(result)), tensors_in(new), strict=True)
        return renewed(output)
