"""Cheaper passes: searching on a private, optimised copy of the network.

A tuning is a list of changes joined by `+`. Any of them that alters the scores or the gradients is
given up, and where the network cannot be copied, the search uses it as it is.
"""

import copy
import math
import time
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from advgen.templates.blocks.outputs import Reader


class Affine(nn.Module):
    """What a BatchNorm is in eval mode; its backward pass is one multiplication."""

    def __init__(self, norm: Any) -> None:
        super().__init__()
        self.scale = (norm.running_var + norm.eps).rsqrt() * (norm.weight if norm.affine else 1)
        self.shift = (norm.bias if norm.affine else 0) - norm.running_mean * self.scale

    def forward(self, maps: Tensor) -> Tensor:
        return torch.addcmul(self.shift[:, None, None], maps, self.scale[:, None, None]).to(maps)


class LeakyByChannel(torch.autograd.Function):
    """PReLU without the gradient of its slopes, which torch computes even if they are frozen."""

    @staticmethod
    def forward(context: Any, maps: Tensor, slopes: Tensor) -> Tensor:
        context.save_for_backward(maps, slopes)
        return functional.prelu(maps, slopes.to(maps))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        maps, slopes = context.saved_tensors
        rectified = torch.ops.aten.threshold_backward(gradient, maps, 0)
        return rectified.lerp_(gradient, slopes.to(maps).view(-1, *[1] * (maps.ndim - 2))), None


class FrozenPReLU(nn.Module):
    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.slopes = layer.weight

    def forward(self, maps: Tensor) -> Tensor:
        return LeakyByChannel.apply(maps, self.slopes)


def fold_layers(network: nn.Module, images: Tensor) -> None:
    """Fold each BatchNorm into the convolution whose output it takes; simplify the others."""
    calls: Counter[nn.Module] = Counter()
    feeding: dict[nn.Module, Any] = {}
    latest: list[Any] = [None, None]

    def note(layer: nn.Module, inputs: Any, output: Any) -> None:
        calls[layer] += 1
        if type(layer) is nn.Conv2d:
            latest[:] = layer, output
        elif type(layer) is nn.BatchNorm2d and inputs[0] is latest[1]:
            feeding[layer] = latest[0]

    with nn.modules.module.register_module_forward_hook(note):
        network(images.clone())
    for parent in list(network.modules()):
        for name, layer in list(parent.named_children()):
            if type(layer) is nn.PReLU:
                setattr(parent, name, FrozenPReLU(layer))
            elif type(layer) is nn.BatchNorm2d and layer.track_running_stats:
                affine, conv = Affine(layer), feeding.get(layer)
                is_foldable = conv is not None and calls[conv] == calls[layer] == 1
                setattr(parent, name, nn.Identity() if is_foldable else affine)
                if conv is not None and is_foldable:
                    bias = affine.shift + (0 if conv.bias is None else conv.bias * affine.scale)
                    conv.weight = nn.Parameter(conv.weight * affine.scale.view(-1, 1, 1, 1), False)
                    conv.bias = nn.Parameter(bias, False)


class Tuned(nn.Module):
    """A frozen copy of a network, with the changes of a tuning."""

    def __init__(self, network: Any, images: Tensor, tuning: str) -> None:
        super().__init__()
        self.changes = tuning.split("+")
        self.network = copy.deepcopy(network).requires_grad_(False)
        if "folded" in self.changes:
            fold_layers(self.network, images[:1])
        self.layout = (
            torch.channels_last if "channels-last" in self.changes else torch.preserve_format
        )
        self.network.to(memory_format=self.layout)
        if "compiled" in self.changes:
            self.network.compile()

    def forward(self, images: Tensor) -> Any:
        with torch.autocast(images.device.type, torch.bfloat16, "bfloat16" in self.changes):
            return self.network(images.to(memory_format=self.layout))


def trial_pass(reader: Reader, network: Any, images: Tensor) -> tuple[Tensor, Tensor, float]:
    """Scores, a gradient, and the seconds that the faster of two such passes took."""
    seconds = math.inf
    for _ in range(2):
        started = time.perf_counter()
        with torch.enable_grad():
            point = images.detach().requires_grad_()
            scores = reader(network, point.clone())
            (gradient,) = torch.autograd.grad((scores[:, 0] - scores.mean(1)).sum(), point)
        gradient = gradient.cpu()  # which waits for the device
        seconds = min(seconds, time.perf_counter() - started)
    return scores.detach(), gradient.flatten(), seconds


def has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def choose_tuning(reader: Reader, network: Any, images: Tensor, exact: bool = False) -> str:
    """The changes that keep scores and gradients, and do not cost time. `exact` keeps float32.

    Timings are noisy, so they only overrule what is usually true by a wide margin: a run is then
    the same from one time to the next.
    """
    if not isinstance(network, nn.Module):
        return "none"
    scores, gradient, seconds = trial_pass(reader, network, images)
    has_convolutions = any(isinstance(layer, nn.Conv2d) for layer in network.modules())
    # A change, the error that it may cause, and the share of the time that it may take.
    candidates = [("folded", 1e-4, 2.0), ("channels-last", 1e-4, 1.4)] * has_convolutions
    candidates += [("bfloat16", 0.03, 0.8)] * (not exact and has_fast_bfloat16(images.device))
    chosen: list[str] = []
    for change, tolerance, share in candidates:
        try:
            tuned = Tuned(network, images, "+".join([*chosen, change]))
            new_scores, new_gradient, new_seconds = trial_pass(reader, tuned, images)
        except Exception:  # a network may resist copying or a new layout in any way
            continue
        error = (new_scores - scores).abs().max() / (scores.max() - scores.min())
        alignment = functional.cosine_similarity(new_gradient, gradient, 0, 1e-30)
        if (
            error <= tolerance
            and alignment >= 1 - max(tolerance, 1e-3)
            and new_seconds <= share * seconds
        ):
            chosen, seconds = [*chosen, change], new_seconds
    return "+".join(chosen) or "none"


class Accelerated:
    """Reads a tuned copy. In reduced precision, close calls are left to the network itself."""

    def __init__(self, *, reader: Reader, tuning: str = "auto") -> None:
        self.reader, self.tuning = reader, tuning
        self.tuned: Any = None

    def __call__(self, network: Any, images: Tensor) -> Tensor:
        if self.tuned is None:
            with torch.no_grad():
                if self.tuning == "auto":
                    self.tuning = choose_tuning(self.reader, network, images[:8])
                is_plain = self.tuning == "none"
                self.tuned = network if is_plain else Tuned(network, images, self.tuning)
        if "bfloat16" not in self.tuning:
            return self.reader(self.tuned, images)
        scores = self.reader(self.tuned, images.clone())
        if scores[0, 0].numel() > 1:  # a label map always has close pixels, and one matters little
            return scores
        rough = scores.detach().flatten(1)
        best = rough.topk(2).values
        close = (best[:, 0] - best[:, 1] < 0.06 * (best[:, 0] - rough.amin(1))).nonzero()[:, 0]
        if not len(close):
            return scores
        with torch.no_grad():
            correction = self.reader(network, images[close]) - scores[close]
        return scores.index_add(0, close, correction)
