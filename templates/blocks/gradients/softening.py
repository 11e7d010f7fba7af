"""A softened backward pass: the scores stay exact, and units that are nearly on get a gradient.

A ReLU that is off passes no gradient, however little it lacks. Networks that were trained against
attacks lean on such thresholds, so the exact gradient points away from their weak spots.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from advgen.templates.blocks.model import Model
from advgen.templates.blocks.problem import Estimator, Problem
from advgen.templates.blocks.rows import Outcome, Rows

DEVIATION_SAMPLES = 4096  # values of a layer, from which its standard deviation is estimated


class SoftReLU(torch.autograd.Function):
    """ReLU with the derivative sigmoid(z / T), where T is `width` deviations of the layer."""

    @staticmethod
    def forward(context: Any, values: Tensor, width: float, in_place: bool) -> Tensor:
        # In memory order, so that no copy is made. The odd stride meets every channel.
        ordered = values.movedim(1, -1) if values.stride(1) == 1 else values
        flat = ordered.reshape(len(values), -1)
        deviation = flat[:, :: flat.shape[1] // DEVIATION_SAMPLES | 1].float().std(1, correction=0)
        scale = (
            (1 / (width * deviation).clamp(min=1e-12))
            .clamp(max=torch.finfo(values.dtype).max)
            .to(values)
        )
        context.save_for_backward((values * scale.view(-1, *[1] * (values.ndim - 1))).sigmoid_())
        if in_place:
            context.mark_dirty(values)
        return values.relu_() if in_place else values.relu()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient * context.saved_tensors[0], None, None


class SoftBackward(TorchFunctionMode):
    def __init__(self, width: float) -> None:
        super().__init__()
        self.width = width

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in ("relu", "relu_") and args and args[0].requires_grad and args[0].ndim > 1:
            in_place = name == "relu_" or kwargs.get("inplace", False)
            return SoftReLU.apply(args[0], self.width, in_place)
        return func(*args, **kwargs)


@contextmanager
def softening(model: Model, width: float) -> Iterator[None]:
    """Only the network is softened. A loss or a space may have a ReLU of its own."""

    def read_softly(network: Any, images: Tensor) -> Any:
        with SoftBackward(width):
            return reader(network, images)

    reader = model.reader
    model.reader = read_softly if width else reader
    try:
        yield
    finally:
        model.reader = reader


def softened(
    problem: Problem, rows: Rows, delta: Tensor, *, estimator: Estimator, relu_width: float = 0.3
) -> Outcome:
    """The width falls to zero during a run, so that its last steps follow the exact gradient."""
    with softening(problem.model, relu_width * (1 - rows.progress)):
        return estimator(problem, rows, delta)
