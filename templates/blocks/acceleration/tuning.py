"""Searching on a private, optimised copy of the network.

A tuning is `none`, or changes joined by `+`: folded, channels-last, bfloat16, compiled.
"""

import copy
import math
import time
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from advgen.templates.blocks.acceleration.folding import fold_layers
from advgen.templates.blocks.outputs import Reader
from advgen.templates.blocks.rows import record

CHANGES = ("folded", "channels-last", "bfloat16", "compiled")


class Tuned(nn.Module):
    """A frozen copy of a network, with the changes of a tuning."""

    def __init__(self, network: Any, images: Tensor, tuning: str) -> None:
        super().__init__()
        vars(self)["original"] = network  # not as a submodule, whose weights would count as ours
        self.changes = tuning.split("+")
        if not set(self.changes) <= set(CHANGES):
            raise ValueError(f"a tuning is auto, none, or some of {'+'.join(CHANGES)}")
        self.network = copy.deepcopy(network).requires_grad_(False)
        if "folded" in self.changes:
            fold_layers(self.network, images[:1])
        is_last = "channels-last" in self.changes
        self.layout = torch.channels_last if is_last else torch.preserve_format
        for layer in self.network.modules():
            if isinstance(layer, nn.Conv2d):
                layer.weight.data = layer.weight.data.to(memory_format=self.layout)
            if "bfloat16" in self.changes and type(layer) in (nn.Conv2d, nn.Linear):
                layer.bfloat16()  # or autocast would convert the weights at every pass
        if "compiled" in self.changes:
            self.network.compile(dynamic=True)

    def forward(self, images: Tensor) -> Any:
        with torch.autocast(images.device.type, torch.bfloat16, "bfloat16" in self.changes):
            return self.network(images.to(memory_format=self.layout))


@record
class Trial:
    scores: Tensor
    gradient: Tensor
    seconds: float


def trial_pass(reader: Reader, network: Any, images: Tensor, enough: float = math.inf) -> Trial:
    """One timed gradient. A first pass may be slow, so it gets a second try."""
    seconds = math.inf
    for _ in range(2):
        started = time.perf_counter()
        with torch.enable_grad():
            point = images.detach().requires_grad_()
            scores = reader(network, point.clone())
            (gradient,) = torch.autograd.grad((scores[:, 0] - scores.mean(1)).sum(), point)
        gradient = gradient.cpu()  # which waits for the device
        seconds = min(seconds, time.perf_counter() - started)
        if seconds < enough:
            break
    return Trial(scores=scores.detach(), gradient=gradient.flatten(1), seconds=seconds)


def is_faithful(tuned: Trial, plain: Trial, is_rough: bool) -> bool:
    error = (tuned.scores - plain.scores).abs().max() / (plain.scores.max() - plain.scores.min())
    alignment = functional.cosine_similarity(tuned.gradient, plain.gradient, 1, 1e-30).mean()
    return bool(
        error <= 0.05 and alignment >= 0.85 if is_rough else error <= 1e-4 and alignment >= 0.999
    )


def has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def choose_tuning(
    reader: Reader, network: Any, images: Tensor, may_round: bool, gradients: float = 0
) -> str:
    """The changes that keep scores and gradients, for a search of about so many gradients.

    Timings are noisy, so they only veto a clear loss: the choice then rarely differs between runs.
    """
    if not isinstance(network, nn.Module):
        return "none"
    # Small networks gain less from a new layout or precision than converting to it costs.
    is_large = images[0, 0].numel() * sum(each.numel() for each in network.parameters()) > 1e9
    foldable = any(isinstance(layer, nn.BatchNorm2d) for layer in network.modules())
    convolves = any(isinstance(layer, nn.Conv2d) for layer in network.modules())
    exact = ["folded"] * foldable + ["channels-last"] * (convolves and is_large)
    may_round = may_round and is_large and has_fast_bfloat16(images.device)
    if not exact and not may_round:
        return "none"
    sample = images[: 1 + 2**13 // images[0, 0].numel()]
    plain = trial_pass(reader, network, sample)

    def seconds_with(changes: list[str], enough: float) -> float:
        try:
            tuned = trial_pass(reader, Tuned(network, sample, "+".join(changes)), sample, enough)
        except Exception:  # a network may resist copying, a new layout or compiling in any way
            return math.inf
        return tuned.seconds if is_faithful(tuned, plain, "bfloat16" in changes) else math.inf

    def will_do(changes: list[str]) -> bool:
        limit = 2 * plain.seconds + 0.02
        return seconds_with(changes, limit) < limit

    choices = [exact, *([each] for each in exact if len(exact) > 1)]
    chosen = next((each for each in choices if each and will_do(each)), [])
    # Only now, since rounding's wider tolerance could hide a fold that is wrong.
    chosen += ["bfloat16"] * (may_round and will_do([*chosen, "bfloat16"]))
    if chosen and gradients * plain.seconds / len(sample) > 3600:  # compiling takes minutes
        is_faster = seconds_with([*chosen, "compiled"], 0) < 0.8 * seconds_with(chosen, 0)
        chosen += ["compiled"] * is_faster
    return "+".join(chosen) or "none"


class Accelerated:
    """Reads a tuned copy. In reduced precision, close calls are left to the network itself."""

    def __init__(
        self,
        y: Any = None,
        *,
        reader: Reader,
        tuning: str = "auto",
        untargeted: bool = False,
        pixelwise: bool = False,
    ) -> None:
        self.reader, self.tuning, self.pixelwise = reader, tuning, pixelwise
        # To leave a label, a close call between two classes that are no label does not matter.
        self.labels = y if untargeted and isinstance(y, Tensor) else None
        self.tuned: Any = None
        self.error: float | None = None

    def __call__(self, network: Any, images: Tensor) -> Tensor:
        if self.tuned is None:
            with torch.no_grad():
                if self.tuning == "auto":
                    self.tuning = choose_tuning(self.reader, network, images, not self.pixelwise)
                is_plain = self.tuning == "none"
                self.tuned = network if is_plain else Tuned(network, images, self.tuning)
        if "bfloat16" not in self.tuning:
            return self.reader(self.tuned, images)
        scores = self.reader(self.tuned, images.clone())
        if self.pixelwise:  # a label map always has close pixels, and one matters little
            return scores
        if self.error is None:
            with torch.no_grad():
                exact = self.reader(network, images[:4].clone())
                self.error = float((exact - scores[:4]).abs().max())
        rough = scores.detach().flatten(1)
        near = rough >= rough.amax(1, keepdim=True) - 3 * self.error
        at_stake = near if self.labels is None else near[:, self.labels.to(near.device).flatten()]
        close = ((near.sum(1) > 1) & at_stake.any(1)).nonzero()[:, 0]
        if not len(close):
            return scores
        return scores.index_copy(0, close, self.reader(network, images[close]))
