"""Spaces of perturbations that are added to the image."""

import torch
from torch import Tensor

from advgen.templates.blocks.core.tensors import clip


class Additive:
    def bounds(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return -x, 1 - x

    def render(self, x: Tensor, delta: Tensor) -> Tensor:
        return x + delta


class Overlay:
    """A perturbation that is the same for every image, so the sum has to be clipped."""

    def bounds(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return -torch.ones_like(x), torch.ones_like(x)

    def render(self, x: Tensor, delta: Tensor) -> Tensor:
        return clip(x + delta)


class Tiled:
    """A square tile, repeated over the image: fewer values to fit, and any image size."""

    def __init__(self, *, tile: int = 64) -> None:
        self.tile = tile

    def bounds(self, x: Tensor) -> tuple[Tensor, Tensor]:
        ones = torch.ones_like(x[:, :, : self.tile, : self.tile])
        return -ones, ones

    def render(self, x: Tensor, delta: Tensor) -> Tensor:
        height, width = x.shape[2:]
        repeated = delta.repeat(1, 1, -(-height // delta.shape[2]), -(-width // delta.shape[3]))
        return clip(x + repeated[:, :, :height, :width])


class Strips(Tiled):
    """A strip of full height, repeated sideways: street scenes vary mostly with height."""

    def bounds(self, x: Tensor) -> tuple[Tensor, Tensor]:
        ones = torch.ones_like(x[..., : self.tile])
        return -ones, ones
