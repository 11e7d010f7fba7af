"""Changes that are confined to a region of the image."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from advgen.templates.blocks.problem import Space


def central_square(x: Tensor, area: float) -> tuple[int, int, int, int]:
    """Top, left, height and width of the largest one within that share of the image."""
    height, width = x.shape[2:]
    side = max(1, min(math.isqrt(int(area * height * width + 1e-6)), height, width))
    return (height - side) // 2, (width - side) // 2, side, side


def box_mask(x: Tensor, boxes: Sequence[Sequence[int]]) -> Tensor:
    inside = x.new_zeros(x.shape[2:], dtype=torch.bool)
    for top, left, height, width in boxes:
        if top + height > x.shape[2] or left + width > x.shape[3]:
            raise ValueError(f"a box reaches beyond the images, which are {tuple(x.shape[2:])}")
        inside[top : top + height, left : left + width] = True
    return inside


class Confined:
    """Another space, inside a region only: a mask, some boxes, or a square at the centre."""

    def __init__(
        self,
        *,
        space: Space,
        mask: Tensor | None = None,
        boxes: Sequence[Sequence[int]] = (),
        area: float = 0.1,
    ) -> None:
        self.space, self.mask, self.boxes, self.area = space, mask, boxes, area

    def region(self, x: Tensor) -> Tensor:
        if self.mask is None:
            return box_mask(x, self.boxes or [central_square(x, self.area)])
        if self.mask.shape != x.shape[2:]:
            raise ValueError(f"the mask is {tuple(self.mask.shape)}, not {tuple(x.shape[2:])}")
        self.mask = self.mask.to(x.device)
        return self.mask != 0

    def bounds(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Zero outside, so that no step and no part of a norm is spent there."""
        low, high = self.space.bounds(x)
        inside = self.region(x) if low.shape[2:] == x.shape[2:] else 1
        return low * inside, high * inside

    def render(self, x: Tensor, delta: Tensor) -> Tensor:
        return self.space.render(x, delta).where(self.region(x), x)


class Cropped(Confined):
    """The same, with a delta that only spans the region, so that blind searches always hit it."""

    def margins(self, x: Tensor) -> tuple[int, int, int, int]:
        places = self.region(x).nonzero()
        (top, left), (bottom, right) = places.amin(0).tolist(), places.amax(0).tolist()
        return left, x.shape[3] - 1 - right, top, x.shape[2] - 1 - bottom

    def bounds(self, x: Tensor) -> tuple[Tensor, Tensor]:
        cut = [-margin for margin in self.margins(x)]
        low, high = (torch.constant_pad_nd(bound, cut) for bound in super().bounds(x))
        return low, high

    def render(self, x: Tensor, delta: Tensor) -> Tensor:
        return super().render(x, torch.constant_pad_nd(delta, self.margins(x)))


class Opaque:
    """Paint that hides what is below it, and so looks the same on every image. Zero is grey."""

    def bounds(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return torch.full_like(x, -0.5), torch.full_like(x, 0.5)

    def render(self, x: Tensor, delta: Tensor) -> Tensor:
        return 0.5 + delta
