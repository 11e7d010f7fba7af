"""Readers: from what a network returns to float32 scores of shape (N, classes, H, W)."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

Reader = Callable[[Any, Tensor], Tensor]


def prediction_in(output: Any) -> Any:
    """The scores or labels among all that a network returns."""
    if isinstance(output, Mapping):
        output = output["logits" if "logits" in output else "out"]
    is_bundle = isinstance(output, tuple) and getattr(output[0], "ndim", 0) > 0
    return output[0] if is_bundle else getattr(output, "logits", output)


def read_scores(network: Any, images: Tensor) -> Tensor:
    """The network's scores as (N, classes, H, W): a class label is a one-pixel label map."""
    output = prediction_in(network(images))
    scores = torch.as_tensor(output, dtype=torch.float32, device=images.device)
    scores = scores.reshape(len(images), -1, *(scores.shape[2:] or (1, 1)))
    return scores if scores.shape[1] > 1 else torch.cat([0 * scores, scores], 1)


def upsampled(network: Any, images: Tensor, *, reader: Reader) -> Tensor:
    """Scores at the size of the images; many segmenters return smaller ones."""
    scores = reader(network, images)
    if scores.shape[2:] == images.shape[2:]:
        return scores
    return functional.interpolate(scores, images.shape[2:], mode="bilinear")


def read_ensemble(network: Any, images: Tensor) -> Tensor:
    """The mean scores of several networks, or the scores of one."""
    if not isinstance(network, nn.ModuleList | list | tuple):
        return read_scores(network, images)
    if any(getattr(member, "training", False) for member in network):
        raise ValueError("a surrogate is in train mode: call eval(), or pass an nn.ModuleList")
    # Copies, because some networks normalise their input in place.
    scores = [read_scores(member, images.clone()) for member in network]
    if len(classes := {each.shape[1] for each in scores}) != 1:
        raise ValueError(f"the surrogates need one number of classes, not {sorted(classes)}")
    size = max(each.shape[2:] for each in scores)
    resized = [functional.interpolate(each, size, mode="bilinear") for each in scores]
    return torch.stack(resized).mean(0)


def read_labels(network: Any, images: Tensor, *, outputs: int = 1024) -> Tensor:
    """One-hot scores that tell the predicted label and nothing else.

    The network may return scores or integer labels; `outputs` bounds the latter. A negative label
    is a refusal to answer. Like a NaN score it reads as NaN, which meets no goal.
    """
    output = prediction_in(network(images))
    try:
        answer = torch.as_tensor(output, device=images.device)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"the model must return scores or integer labels: {error}") from error
    if answer.shape[:1] != images.shape[:1]:
        raise ValueError(f"the model turns {len(images)} images into shape {tuple(answer.shape)}")
    if answer.is_floating_point():
        scores = read_scores(lambda _: answer, images).detach()
        if scores[0, 0].numel() > 1:
            scores = functional.interpolate(scores, images.shape[2:], mode="bilinear")
        top, classes = scores.max(1, keepdim=True), scores.shape[1]
        labels = top.indices.masked_fill(top.values.isnan(), -1)
    else:
        size = images.shape[2:] if answer.ndim > 2 else (1, 1)
        labels, classes = answer.long().reshape(len(images), 1, *size), outputs
        if labels.max() >= classes:
            raise ValueError(f"the model gave the label {labels.max()}: set `outputs` above it")
    blank = images.new_zeros(len(images), classes, *labels.shape[2:], dtype=torch.float32)
    return blank.scatter_(1, labels.relu(), 1.0).masked_fill_(labels < 0, torch.nan)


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
