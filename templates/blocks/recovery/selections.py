"""Soft gradients for hard selections: thresholds, winners that take all, medians and sorting.

The exact gradient of a selection ignores that a small change may select something else.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from advgen.templates.blocks.outputs import Reader
from advgen.templates.blocks.recovery.bridge import Rule, call_bridged
from advgen.templates.blocks.recovery.quantisation import QuantisedBridge
from advgen.templates.blocks.recovery.wrapping import called_through

LONGEST_SOFT_SORT = 32  # since a soft sort compares all pairs


def soft_selection(
    network: Any, images: Tensor, *, reader: Reader, selection_width: float = 0.06
) -> Tensor:
    """As `float_twin`, and the gradient also tells what is close to being selected."""
    bridge = partial(SelectionBridge, Softly(selection_width))
    return reader(called_through(partial(call_bridged, bridge), network), images)


class Softly:
    """Soft forms of selections. The width is a share of the typical distance from a threshold."""

    def __init__(self, width: float) -> None:
        self.width = width

    def step(self, lead: Tensor) -> Tensor:
        """Each image has its own scale. Unlike a sigmoid's, the slope never rounds to zero."""
        axes = tuple(range(1, lead.ndim)) or None
        typical = lead.detach().nan_to_num(0, 0, 0).abs().mean(axes, keepdim=True)
        return 0.5 + 0.5 * (lead / (2 * self.width * typical + 1e-12)).atan().sin()

    def rank(self, values: Tensor, chosen: Tensor, dim: int) -> Tensor:
        """The mean of the values near the chosen one, any of which may be chosen next."""
        distance = (values - chosen).detach().abs()
        scale = 3 * self.width * distance.mean(dim, keepdim=True) + 1e-12
        return ((-distance / scale).softmax(dim) * values).sum(dim, keepdim=True)

    def median(self, values: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
        if dim is None:
            return values.median()
        return self.kth_value(values, (values.shape[dim] + 1) // 2, dim, keepdim)

    def kth_value(self, values: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Any:
        soft = self.rank(values, values.detach().kthvalue(k, dim, keepdim=True).values, dim)
        return soft if keepdim else soft.squeeze(dim), None

    def sort(self, values: Tensor, dim: int = -1, descending: bool = False, **_: Any) -> Any:
        ordered = values.sort(dim, descending).values
        if values.shape[dim] <= LONGEST_SOFT_SORT:
            ordered = torch.cat([self.rank(values, at, dim) for at in ordered.split(1, dim)], dim)
        return ordered, None

    def threshold(self, values: Tensor, level: float, value: float, **_: Any) -> Tensor:
        return blend(self.step(values - level), values, value)

    def rules(self) -> dict[str, Rule]:
        return {
            **dict.fromkeys(("gt", "ge"), lambda values, other: self.step(values - other)),
            **dict.fromkeys(("lt", "le"), lambda values, other: self.step(other - values)),
            **dict.fromkeys(("invert", "logical_not"), lambda mask: 1 - mask),
            "sign": lambda values: 2 * self.step(values),
            "heaviside": lambda values, _: self.step(values),
            "threshold": self.threshold,
            "masked_fill": lambda values, mask, value: blend(mask, value, values),
            "median": self.median,
            "kthvalue": self.kth_value,
            "sort": self.sort,
        }


def blend(mask: Tensor, chosen: Any, other: Any) -> Tensor:
    """An infinite value stays out of it, since no share of it is finite."""
    chosen, other = (torch.as_tensor(each, device=mask.device) for each in (chosen, other))
    hard = torch.where(mask > 0.5, chosen, other)
    if not mask.requires_grad:
        return hard
    return hard + (mask - mask.detach()) * (chosen - other).detach().nan_to_num(0, 0, 0)


class SelectionBridge(QuantisedBridge):
    def __init__(self, softly: Softly) -> None:
        super().__init__()
        self.softly, self.rules = softly, {**QuantisedBridge.rules, **softly.rules()}
        self.winners = WeakIdKeyDictionary()  # a soft mask for the indices that `topk` gave

    def run(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        if name == "where" and func is Tensor.where:
            func, args = torch.where, (args[1], args[0], *args[2:])
        if name == "setitem" and self.is_soft_mask(args[1]) and torch.as_tensor(args[2]).ndim == 0:
            self.run(Tensor.masked_fill_, "masked_fill", args, {})
            return None
        result = super().run(func, name, args, kwargs)
        if name == "topk" and result[0].grad_fn is not None:
            self.remember_winners(result[1], *args, **kwargs)
        elif name == "scatter" and len(args) == 4 and args[2] in self.winners:
            return self.with_soft_winners(result, *args)
        return result

    def is_soft_mask(self, index: Any) -> bool:
        return isinstance(index, Tensor) and index.dtype == torch.bool and index in self.twins

    def remember_winners(
        self,
        indices: Tensor,
        values: Tensor,
        k: int,
        dim: int = -1,
        largest: bool = True,
        *_: Any,
        **__: Any,
    ) -> None:
        signed = (1 if largest else -1) * self.differentiable(values)
        last = signed.gather(dim, indices).amin(dim, keepdim=True)
        self.winners[indices] = self.softly.step(signed - last), self.differentiable(values)

    def with_soft_winners(
        self, result: Tensor, _: Tensor, dim: int, indices: Tensor, put: Any
    ) -> Any:
        """`scatter` writes the winners themselves, or a constant that marks them."""
        mask, values = self.winners[indices]
        if mask.shape != result.shape or not result.is_floating_point():
            return result
        if isinstance(put, Tensor) and put.grad_fn is not None:
            jump = values.detach()
        else:  # from the value of the others to that of the winners
            marked = result.detach().gather(dim, indices).mean()
            others = result.detach().scatter(dim, indices, torch.nan).nanmean().nan_to_num()
            jump = marked - others
        return result.add_((mask - mask.detach()) * jump)

    def twin_result(self, func: Any, name: str, args: Any, kwargs: Any, values: Any) -> Any:
        if name == "where" and len(args) == 3:
            return blend(*args)
        return super().twin_result(func, name, args, kwargs, values)
