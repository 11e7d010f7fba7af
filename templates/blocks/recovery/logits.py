"""Readers that turn probabilities and extreme scores into logits of an ordinary size.

A network that needs no such help passes unchanged, as it may be a surrogate beside one that does.
"""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from advgen.templates.blocks.outputs import Reader, read_scores
from advgen.templates.blocks.recovery.wrapping import called_through, operation_name

ACTIVATIONS = "softmax", "sigmoid", "log_sigmoid"


def log_probabilities(network: Any, images: Tensor, *, reader: Reader) -> Tensor:
    """The logarithms of probabilities, which differ as the logits do until they underflow."""
    return reader(called_through(read_logarithms, network), images)


def read_logarithms(network: Any, images: Tensor) -> Tensor:
    return as_logarithms(read_scores(network, images))


def as_logarithms(scores: Tensor) -> Tensor:
    if scores.shape[1] == 1:  # the probability of class 1, or its logarithm
        single = scores.clamp(max=0).exp() if (scores < -1e-3).any() else scores
        scores = torch.cat([1 - single, single], 1).relu()
    are_probabilities = ((scores >= 0) & (scores <= 1.01)).all(1, keepdim=True)
    return (scores.clamp(min=0) + 1e-38).log().where(are_probabilities, scores)


class LastActivation(TorchFunctionMode):
    """Remembers the input and the output of the last softmax or sigmoid."""

    last: tuple[Tensor, Tensor] | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if operation_name(func) in ACTIVATIONS and args and result.is_floating_point():
            self.last = args[0], result
        return result

    def logits_of(self, scores: Tensor) -> Tensor | None:
        """What the activation was given, if these scores (N, outputs, H, W) are its output."""
        if not self.last:
            return None
        logits, activated = (each.to(scores) for each in self.last)
        is_single = activated.numel() == scores[:, -1].numel()
        scores = scores[:, -1:] if is_single else scores  # it may stand beside its complement
        if activated.numel() != scores.numel():
            return None
        if activated.ndim == 4 and activated.shape == scores.movedim(1, 3).shape != scores.shape:
            logits, activated = logits.movedim(3, 1), activated.movedim(3, 1)
        logits, activated = logits.reshape(scores.shape), activated.reshape(scores.shape)
        forms = [activated, activated.exp()] if is_single else [activated]
        if not any(torch.allclose(each, scores, 1e-6, 0, equal_nan=True) for each in forms):
            return None
        return torch.cat([torch.zeros_like(logits), logits], 1) if is_single else logits


def logits_behind(network: Any, images: Tensor, *, reader: Reader) -> Tensor:
    """What a last softmax or sigmoid was given. Unlike its output, that never saturates."""
    return reader(called_through(read_before_activation, network), images)


def read_before_activation(network: Any, images: Tensor) -> Tensor:
    with LastActivation() as watcher:
        scores = read_scores(network, images)
    logits = watcher.logits_of(scores)
    return as_logarithms(scores) if logits is None else logits


def rescaled(network: Any, images: Tensor, *, reader: Reader, temperature: float = 1.0) -> Tensor:
    """Logits over a temperature, since losses vanish on tiny ones and saturate on huge ones."""

    def divided(network: Any, images: Tensor) -> Tensor:
        scores = read_scores(network, images) / temperature
        return torch.cat([torch.zeros_like(scores), scores], 1) if scores.shape[1] == 1 else scores

    return reader(called_through(divided, network), images)
