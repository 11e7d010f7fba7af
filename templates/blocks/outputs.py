"""Readers: from what a network returns to float32 scores of shape (N, classes, H, W)."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

Reader = Callable[[Any, Tensor], Tensor]


def read_scores(network: Any, images: Tensor) -> Tensor:
    """The network's scores as (N, classes, H, W): a class label is a one-pixel label map."""
    output = network(images)
    if isinstance(output, Mapping):
        output = output["logits" if "logits" in output else "out"]
    output = output[0] if isinstance(output, tuple) else getattr(output, "logits", output)
    scores = torch.as_tensor(output, dtype=torch.float32, device=images.device)
    scores = scores.reshape(len(images), -1, *(scores.shape[2:] or (1, 1)))
    return scores if scores.shape[1] > 1 else torch.cat([0 * scores, scores], 1)


def upsampled(network: Any, images: Tensor, *, reader: Reader) -> Tensor:
    """Scores at the size of the images; many segmenters return smaller ones."""
    scores = reader(network, images)
    if scores.shape[2:] == images.shape[2:]:
        return scores
    return functional.interpolate(scores, images.shape[2:], mode="bilinear")


def read_labels(network: Any, images: Tensor, *, outputs: int = 1024) -> Tensor:
    """One-hot scores that tell the predicted label and nothing else.

    The network may return scores or labels; `outputs` bounds the labels of one that has no scores.
    """
    answer = network(images)
    if not isinstance(answer, Mapping | tuple) and not hasattr(answer, "logits"):
        answer = torch.as_tensor(answer, device=images.device)
    if isinstance(answer, Tensor) and not answer.is_floating_point():
        labels = answer.long().reshape(
            len(images), 1, *(images.shape[2:] if answer.ndim > 2 else (1, 1))
        )
        blank = images.new_zeros(len(images), outputs, *labels.shape[2:], dtype=torch.float32)
        return blank.scatter_(1, labels.clamp(max=outputs - 1), 1.0)
    scores = read_scores(lambda _: answer, images).detach()
    if scores[0, 0].numel() > 1:
        scores = functional.interpolate(scores, images.shape[2:], mode="bilinear")
    top = scores.max(1, keepdim=True)
    return torch.zeros_like(scores).scatter_(1, top.indices, top.values.isfinite().float())


def merge_removed(network: Any, images: Tensor, *, reader: Reader, remove: Sequence[int]) -> Tensor:
    """Fold the classes to remove into the first of them, so that leaving it leaves them all."""
    scores = reader(network, images)
    merged = scores.clone()
    merged[:, list(remove)] = scores.detach().amin(1, keepdim=True) - 1
    merged[:, remove[0]] = scores[:, list(remove)].amax(1)
    return merged


class StraightThrough(TorchFunctionMode):
    """Within it, rounding and detaching keep their value but pass gradients on unchanged."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        blocks = getattr(func, "__name__", "") in ("round", "floor", "ceil", "trunc", "detach")
        if blocks and args and args[0].requires_grad:
            return result.detach() + (args[0] - args[0].detach())
        return result


def straight_through(network: Any, images: Tensor, *, reader: Reader) -> Tensor:
    """The same scores, with gradients that get past quantisation."""
    with StraightThrough():
        return reader(network, images)
