"""Carrying gradients over the steps of a model that have none. No forward value changes.

Where a result cannot hold a gradient, as an integer cannot, a float *twin* holds it instead. The
twin has the same values, and it is computed by a rule, or else by the same operation on twins.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from advgen.templates.blocks.outputs import Reader
from advgen.templates.blocks.recovery.escapes import Escapes
from advgen.templates.blocks.recovery.regression import scalar_fit
from advgen.templates.blocks.recovery.wrapping import (
    as_float,
    called_through,
    operation_library,
    operation_name,
    tensors_in,
    with_gradient_of,
    with_tensors,
)

Rule = Callable[..., Any]  # takes an operation's arguments, with twins in the place of tensors

EXITS = ("numpy", "array", "tolist", "dlpack")
IMPORTS = ("tensor", "as_tensor", "asarray", "new_tensor", "frombuffer")
ROUNDINGS = ("round", "floor", "ceil", "trunc", "fix", "poisson", "bernoulli", "deepcopy")
CASTS = (
    "to",
    "to_copy",
    "type",
    "type_as",
    "byte",
    "char",
    "short",
    "int",
    "long",
    "tensor",
    "as_tensor",
)
AUGMENTED = ("iadd", "isub", "imul", "idiv", "iand", "ior", "ilshift", "irshift", "setitem")


def unchanged(values: Any, *_: Any, **__: Any) -> Any:
    return values


def true_quotient(values: Any, divisor: Any, **_: Any) -> Any:
    return values / divisor


def inclusive_clamp(values: Tensor, *limits: Any, **named: Any) -> Tensor:
    """Rounded values often lie on a limit, where some versions of torch pass no gradient."""
    clamped = values.clamp(*limits, **named)
    return values.where(clamped == values, clamped)


def soft_one_hot(levels: Tensor, num_classes: int = -1) -> Tensor:
    """For the levels of a pixel, which a small change moves to the next one."""
    count = int(levels.max()) + 1 if num_classes < 0 else num_classes
    return (-(levels[..., None] - torch.arange(count, device=levels.device)).square()).softmax(-1)


STEP_RULES: dict[str, Any] = {
    "one_hot": soft_one_hot,
    **dict.fromkeys((*ROUNDINGS, *CASTS), unchanged),
    **dict.fromkeys(("floordiv", "floor_divide", "div", "divide"), true_quotient),
    **dict.fromkeys(("clamp", "clip"), inclusive_clamp),
    # A remainder is what rounding takes away, as in `x - x % step`.
    **dict.fromkeys(("remainder", "fmod", "mod", "frac"), lambda values, *_: 0 * values),
}


def straight_through(network: Any, images: Tensor, *, reader: Reader) -> Tensor:
    """The same scores, with gradients past rounding, casts, `no_grad`, NumPy and Pillow."""
    return reader(called_through(partial(call_bridged, Bridge), network), images)


def call_bridged(new_bridge: "Callable[[], Bridge]", network: Any, images: Tensor) -> Any:
    if not (images.requires_grad and torch.is_grad_enabled()):
        return network(images)
    images = images.clone()  # so that it has a `grad_fn`, like all that stems from it
    with new_bridge() as bridge:
        output = network(images)
    if hasattr(output, "__array_interface__"):
        output = torch.as_tensor(output)
    return with_tensors(bridge.differentiable, output)


class Bridge(TorchFunctionMode):
    """Within it, all that stems from a tensor with a graph has one too, or a twin that does."""

    rules: Mapping[str, Rule] = STEP_RULES

    def __init__(self) -> None:
        super().__init__()
        self.twins = WeakIdKeyDictionary()  # None for what is known not to stem from the image
        self.escapes = Escapes()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = operation_name(func), kwargs or {}
        if name == "set_grad_enabled":  # `no_grad` is ignored
            return None
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False), torch.enable_grad():
                given = with_tensors(lambda t: t.clone() if t.is_inference() else t, (args, kwargs))
                return self.run(func, name, *given)
        return self.run(func, name, args, kwargs)

    def run(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        twins = [(each, self.twin_of(each)) for each in tensors_in((args, kwargs))]
        live = [(each, twin) for each, twin in twins if twin is not None]
        if not live:
            with torch.no_grad():
                result = func(*args, **kwargs)
            is_derived = name not in IMPORTS and operation_library(func) == "aten"
            if self.escapes.departures and is_derived:
                self.twins.update(dict.fromkeys(tensors_in(result)))
            return result
        if name in EXITS:
            with torch.enable_grad():
                self.escapes.add(live[0][1])
            return func(args[0].detach(), *args[1:], **kwargs)
        if name in ("detach", "data") and live[0][0] is live[0][1]:
            return args[0]
        # Gradients are still off inside an `autograd.Function`, whose own backward may be missing.
        is_usual = torch.is_grad_enabled() and all(each is twin for each, twin in live)
        target = written_by(func, name, args, kwargs)
        is_usual &= "out" not in kwargs and (target is None or target.is_floating_point())
        if is_usual and not self.has_rule(name, args, kwargs):
            result = func(*args, **kwargs)
            if operation_library(func) == "aten" and not is_integer(result):
                return result
        return self.bridged(func, name, args, kwargs, target)

    def has_rule(self, name: str, args: Any, kwargs: Any) -> bool:
        """Casts need theirs only if they give integers, and division only if it rounds."""
        if name in ("div", "divide"):
            return bool(kwargs.get("rounding_mode"))
        return name in self.rules and (name not in CASTS or name == "tensor")

    def twin_of(self, values: Tensor) -> Tensor | None:
        """The tensor itself if it has a graph, and None if it does not stem from the image."""
        if (twin := self.twins.get(values)) is not None:
            return twin
        if values.grad_fn is not None:
            return values
        is_new = self.escapes.departures and values not in self.twins
        if is_new and values.numel() > 1 and not isinstance(values, nn.Parameter):
            with torch.enable_grad():
                twin = self.escapes.twin_of(floats := as_float(values))
                self.twins[values] = twin = None if twin is None else with_gradient_of(twin, floats)
        return twin

    def differentiable(self, values: Tensor) -> Tensor:
        """Labels stay integers."""
        twin = self.twin_of(values)
        is_float = values.is_floating_point() or values.is_quantized
        return twin if twin is not None and is_float else values

    def bridged(self, func: Any, name: str, args: Any, kwargs: Any, target: Tensor | None) -> Any:
        """The true result from tensors without a graph, joined with the gradient of its twin."""

        def stand_in(values: Tensor) -> Tensor:
            twin = self.twin_of(values)
            if values is target:
                return (as_float(values) if twin is None else twin).clone()
            return twin if twin is not None else as_float(values) if values.is_quantized else values

        with torch.enable_grad():
            twin_args, twin_kwargs = with_tensors(stand_in, (args, kwargs))
        twin_kwargs.pop("out", None)
        bare_args, bare_kwargs = with_tensors(Tensor.detach, (args, kwargs))
        if func.__name__ in ("__get__", "__set__"):
            bare_args = args  # a property belongs to the tensor itself
        result = func(*bare_args, **bare_kwargs)
        values = result if target is None else target.detach()
        if not tensors_in(values):
            return result
        with torch.enable_grad():
            twin = self.twin_result(func, name, twin_args, twin_kwargs, values)
        if target is not None:
            if (joined := self.joined(values, twin)) in self.twins:
                self.twins[target] = self.twins[joined]
            elif joined.requires_grad:
                self.twins.pop(target, None)
                target.copy_(joined)
            return None if result is None else target
        if isinstance(values, Tensor):
            return self.joined(values, twin)
        if twin is None:
            return result
        return type(result)([self.joined(*each) for each in zip(result, twin, strict=True)])

    def twin_result(self, func: Any, name: str, args: Any, kwargs: Any, values: Any) -> Any:
        """By a rule, else by the operation itself, else by a linear fit, as for a look-up table."""
        is_foreign = name not in self.rules and operation_library(func) != "aten"
        # An integer among the arguments may be an index, or else a weight that has to be a float.
        for change in () if is_foreign else (unchanged, as_float):
            with suppress(RuntimeError, TypeError, IndexError):  # it may only take integers
                twin = self.rules.get(name, func)(*with_tensors(change, args), **kwargs)
                twin = args[0] if name == "setitem" else twin
                if any(each.requires_grad for each in tensors_in(twin)):
                    return twin
                break
        given = [each for each in tensors_in((args, kwargs)) if each.grad_fn is not None]
        for each in given:
            is_alike = isinstance(values, Tensor) and values.shape == each.shape
            if (
                is_alike
                and values.dtype != torch.bool
                and (fit := scalar_fit(each, as_float(values)))
            ):
                return fit.twin
        if is_foreign:  # such as a JPEG encoder, whose decoder will bring the picture back
            for each in given:
                self.escapes.add(each)
        return None

    def joined(self, values: Any, twin: Any) -> Any:
        if not isinstance(twin, Tensor) or not twin.requires_grad or twin.shape != values.shape:
            return values
        can_hold_graph = values.is_floating_point() and torch.is_grad_enabled()
        with torch.enable_grad():
            twin = with_gradient_of(twin, as_float(values))
        if can_hold_graph:
            return twin
        self.twins[values] = twin
        return values


def is_integer(result: Any) -> bool:
    return isinstance(result, Tensor) and not (result.is_floating_point() or result.is_complex())


def written_by(func: Any, name: str, args: Any, kwargs: Any) -> Tensor | None:
    """The tensor that an operation changes in place."""
    spelled = getattr(func, "__name__", "").partition(".")[0]
    is_in_place = spelled.endswith("_") and not spelled.endswith("__") and name != "requires_grad"
    changed = (
        args[0] if args and (is_in_place or name in AUGMENTED or kwargs.get("inplace")) else None
    )
    changed = kwargs.get("out", changed)
    return changed if isinstance(changed, Tensor) else None
