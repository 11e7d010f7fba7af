"""A float twin of a quantised network, which gives the gradients that integer kernels lack."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.weak import WeakIdKeyDictionary

from advgen.templates.blocks.outputs import Reader
from advgen.templates.blocks.recovery.bridge import (
    STEP_RULES,
    Bridge,
    Rule,
    call_bridged,
    unchanged,
)
from advgen.templates.blocks.recovery.wrapping import as_float, called_through

UNPACKED = WeakIdKeyDictionary()  # unpacking a layer's weights takes longer than a pass through it


def float_twin(network: Any, images: Tensor, *, reader: Reader) -> Tensor:
    """As `straight_through`, and each quantised layer has the gradient of its float form."""
    return reader(called_through(partial(call_bridged, QuantisedBridge), network), images)


def unpacked(packed: Any) -> tuple[Tensor, Tensor | None]:
    if packed not in UNPACKED:
        weight, bias = packed.unpack()
        UNPACKED[packed] = as_float(weight).float(), None if bias is None else bias.detach()
    return UNPACKED[packed]


def float_linear(values: Tensor, packed: Any, *_: Any, **__: Any) -> Tensor:
    return functional.linear(values, *unpacked(packed))


def float_convolution(values: Tensor, packed: Any, *_: Any, **__: Any) -> Tensor:
    weight, bias = unpacked(packed)
    is_line = values.ndim == 3  # which is packed as a picture of one row
    layout = packed.stride(), packed.padding(), packed.dilation()
    rest = packed.transpose(), packed.output_padding(), packed.groups()
    result = torch.convolution(
        values[:, :, None] if is_line else values, weight, bias, *layout, *rest
    )
    return result[:, :, 0] if is_line else result


def float_batch_norm(
    values: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, eps: float, *_: Any
) -> Tensor:
    return functional.batch_norm(values, mean, variance, weight, bias, eps=eps)


def with_first(count: int, function: Callable[..., Tensor]) -> Rule:
    """The other arguments are the scale and the zero point of the result."""
    return lambda *args, **_: function(*args[:count])


def then_relu(rule: Rule) -> Rule:
    return lambda *args, **kwargs: torch.relu(rule(*args, **kwargs))


def quantised_rules() -> dict[str, Rule]:
    rules: dict[str, Rule] = {
        "linear": float_linear,
        **dict.fromkeys(("conv1d", "conv2d", "conv3d"), float_convolution),
        **dict.fromkeys(("conv_transpose1d", "conv_transpose2d"), float_convolution),
        **dict.fromkeys(("batch_norm", "batch_norm2d", "batch_norm3d"), float_batch_norm),
        **dict.fromkeys(("add", "add_scalar"), with_first(2, torch.add)),
        **dict.fromkeys(("mul", "mul_scalar"), with_first(2, torch.mul)),
        "cat": lambda parts, dim=0, *_, **__: torch.cat(parts, dim),
    }
    rules |= {f"{name}_relu": then_relu(rule) for name, rule in rules.items()}
    rules |= {f"{name}_dynamic{kind}": rules[name] for name in rules for kind in ("", "_fp16")}
    rules |= {
        "matmul": with_first(2, torch.matmul),
        "softmax": with_first(2, torch.softmax),
        "sigmoid": with_first(1, torch.sigmoid),
        "hardswish": with_first(1, functional.hardswish),
        "relu6": with_first(1, functional.relu6),
        "dropout": unchanged,
        "leaky_relu": with_first(2, functional.leaky_relu),
        "elu": lambda values, scale, zero, alpha=1.0, *_: functional.elu(values, alpha),
        "prelu": with_first(2, functional.prelu),
        "layer_norm": lambda values, shape, weight, bias, eps, *_, **__: functional.layer_norm(
            values, shape, weight, bias, eps
        ),
        "group_norm": with_first(5, functional.group_norm),
        "instance_norm": lambda values, weight, bias, eps, *_: functional.instance_norm(
            values, weight=weight, bias=bias, eps=eps
        ),
    }
    conversions = "quantize_per_tensor", "quantize_per_channel", "dequantize"
    named = {f"quantized.{name}": rule for name, rule in rules.items()}
    named["quantized_max_pool2d"] = torch.max_pool2d
    return named | dict.fromkeys(conversions, unchanged)


class QuantisedBridge(Bridge):
    rules = STEP_RULES | quantised_rules()

    def twin_result(self, func: Any, name: str, args: Any, kwargs: Any, values: Any) -> Any:
        """A value beyond the range of the integers is cut off, which often serves as a ReLU."""
        if name.startswith("dequantize_per") or (
            name.startswith("quantize_per") and not values.is_quantized
        ):  # in a graph from torch.export, where quantised values are plain integers
            scale = torch.as_tensor(args[1]).to(args[0])
            if scale.numel() == 1:
                return args[0] * scale if name.startswith("de") else args[0] / scale
        twin = super().twin_result(func, name, args, kwargs, values)
        is_requantised = name in self.rules and getattr(values, "is_quantized", False)
        if twin is None or not is_requantised or values.qscheme() != torch.per_tensor_affine:
            return twin
        limits, scale, zero = torch.iinfo(values.dtype), values.q_scale(), values.q_zero_point()
        return twin.clamp((limits.min - zero - 0.5) * scale, (limits.max - zero + 0.5) * scale)
