"""What the readers of this folder share: each one changes how a network is called."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

Call = Callable[[Any, Tensor], Any]  # from a network and images to an output


class WrappedNetwork(nn.Module):
    def __init__(self, network: Any, call: Call) -> None:
        super().__init__()
        self.network, self.call = network, call
        self.training = getattr(network, "training", False)
        vars(self)["original"] = getattr(network, "original", network)  # not as a submodule

    def forward(self, images: Tensor) -> Any:
        return self.call(self.network, images)


def called_through(call: Call, network: Any) -> Any:
    """The network, or each member of an ensemble, with `call` in charge of calling it."""
    if isinstance(network, nn.ModuleList | list | tuple):
        return [WrappedNetwork(member, call) for member in network]
    return WrappedNetwork(network, call)


def operation_name(func: Any) -> str:
    """One name for all spellings: `x.round_()` and `aten.round.default` are both `round`."""
    name = getattr(func, "__name__", "")
    if name == "__get__":  # a property, such as `data`
        name = getattr(func.__self__, "__name__", "")
    name = name.partition(".")[0].strip("_")
    return f"quantized.{name}" if operation_library(func) == "quantized" else name


def operation_library(func: Any) -> str:
    """The `library` of an operator `torch.ops.library.name`. Torch's own is `aten`."""
    module = getattr(func, "__module__", None) or ""
    return module.rpartition(".")[2] if module.startswith("torch._ops.") else "aten"


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, dict):
        return tensors_in(list(value.values()))
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in tensors_in(each)]
    return [value] if isinstance(value, Tensor) else []


def with_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    """The same plain lists, tuples and dicts, with each tensor in them changed."""
    if type(value) is dict:
        return {key: with_tensors(change, each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(with_tensors(change, each) for each in value)
    return change(value) if isinstance(value, Tensor) else value


def as_float(values: Tensor) -> Tensor:
    if values.is_quantized:
        return values.dequantize()
    return values if values.is_floating_point() else values.float()


def with_gradient_of(twin: Tensor, values: Tensor) -> Tensor:
    """Exactly these values, whose gradient is that of the twin."""
    result = torch.empty_like(values).copy_(twin)
    result.detach().copy_(values.detach())
    return result
