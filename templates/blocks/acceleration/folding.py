"""Simpler layers for a frozen network in eval mode."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


class Affine(nn.Module):
    """What a BatchNorm is in eval mode; its backward pass is one multiplication."""

    def __init__(self, norm: Any) -> None:
        super().__init__()
        self.scale = (norm.running_var + norm.eps).rsqrt() * (norm.weight if norm.affine else 1)
        self.shift = (norm.bias if norm.affine else 0) - norm.running_mean * self.scale

    def forward(self, maps: Tensor) -> Tensor:
        shift, scale = (each.to(maps)[:, None, None] for each in (self.shift, self.scale))
        return torch.addcmul(shift, maps, scale)


class LeakyByChannel(torch.autograd.Function):
    """PReLU without the gradient of its slopes, which torch computes even if they are frozen."""

    @staticmethod
    def forward(context: Any, maps: Tensor, slopes: Tensor) -> Tensor:
        context.save_for_backward(maps, slopes)
        return functional.prelu(maps, slopes)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        maps, slopes = context.saved_tensors
        rectified = torch.ops.aten.threshold_backward(gradient, maps, 0)
        return rectified.lerp_(gradient, slopes.view(-1, *[1] * (maps.ndim - 2))), None


class FrozenPReLU(nn.Module):
    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.slopes = layer.weight

    def forward(self, maps: Tensor) -> Tensor:
        if torch.is_autocast_enabled(maps.device.type):
            maps = maps.to(torch.get_autocast_dtype(maps.device.type))
        return LeakyByChannel.apply(maps, self.slopes.to(maps))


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

    hooks = [layer.register_forward_hook(note) for layer in network.modules()]
    network(images.clone())
    for hook in hooks:
        hook.remove()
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
