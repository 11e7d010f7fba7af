"""Watching which of torch's operations a model calls, without changing any."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from advgen.templates.blocks.recovery.bridge import EXITS, ROUNDINGS, is_integer
from advgen.templates.blocks.recovery.wrapping import operation_name, tensors_in

# What to call each operation that has no gradient, or one that tells nothing.
OBSTACLES = {
    **dict.fromkeys((*ROUNDINGS, "floordiv", "floor_divide", "remainder", "fmod"), "rounding"),
    **dict.fromkeys(("detach", "data", "deepcopy"), "detaching"),
    **dict.fromkeys(EXITS, "code outside torch"),
    **dict.fromkeys(("gt", "ge", "lt", "le", "sign", "heaviside", "threshold"), "thresholds"),
    **dict.fromkeys(("median", "kthvalue", "sort", "topk"), "selection by rank"),
    **dict.fromkeys(("argmax", "argsort", "max", "eq"), "decisions"),
}
SELECTIONS = {"thresholds", "selection by rank"}


class Operations(TorchFunctionMode):
    """Notes all names, and the obstacles that a gradient would meet."""

    def __init__(self) -> None:
        super().__init__()
        self.called: set[str] = set()
        self.obstacles: set[str] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = operation_name(func), kwargs or {}
        self.called.add(name)
        has_graph = any(each.grad_fn is not None for each in tensors_in(args))
        if has_graph and name in OBSTACLES:
            self.obstacles.add(OBSTACLES[name])
        result = func(*args, **kwargs)
        if has_graph and name not in OBSTACLES and tensors_in(result):
            if kwargs.get("rounding_mode"):
                self.obstacles.add("rounding")
            elif is_integer(result) and result.dtype != torch.bool and result.numel() > 1:
                self.obstacles.add("quantisation" if result.is_quantized else "casts to integers")
            elif name.startswith("quantized."):
                self.obstacles.add("quantisation")
            elif not torch.is_grad_enabled():
                self.obstacles.add("code that runs without gradients")
        return result
