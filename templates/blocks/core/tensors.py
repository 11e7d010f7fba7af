"""Small operations on perturbations of shape (N, C, H, W)."""

import math

import torch
from torch import Tensor
from torch.nn import functional

TINY = 1e-37  # the least divisor: near the smallest normal float32
HUGE = 1e9  # stands in for an infinite value, and leaves room to add and to square


def total(values: Tensor) -> Tensor:
    return values.sum((1, 2, 3), keepdim=True)


def unit(vector: Tensor) -> Tensor:
    """Of Euclidean length one, even where the squares would overflow or underflow."""
    vector = vector / vector.abs().amax((1, 2, 3), keepdim=True).clamp(min=TINY)
    return vector / total(vector.square()).sqrt().clamp(min=1)


def euclidean(delta: Tensor) -> Tensor:
    return torch.linalg.vector_norm(delta, dim=(1, 2, 3), keepdim=True)


def orthogonal_unit(vector: Tensor, axis: Tensor) -> Tensor:
    """The unit vector along the part of `vector` that is at right angles to `axis`."""
    axis = unit(axis)
    return unit(vector - total(vector * axis) * axis)


def among_largest(worth: Tensor, count: Tensor) -> Tensor:
    """Marks the `count` largest entries of each row. A fraction rounds down; ties never add any."""
    order = worth.flatten(1).argsort(dim=1, descending=True)
    chosen = torch.arange(1, order.shape[1] + 1, device=order.device) <= count.view(-1, 1)
    return torch.zeros_like(chosen).scatter_(1, order, chosen).view(worth.shape)


def clip(images: Tensor) -> Tensor:
    """Into [0, 1]. Unlike `clamp` in some versions of torch, it keeps the gradient at 0 and 1."""
    clipped = images.detach().clamp(0, 1)
    return torch.where(clipped == images, images, clipped)


def random_signs(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape).bernoulli_().mul_(2).sub_(1)


def grid_noise(like: Tensor, cells: int) -> Tensor:
    """Gaussian noise on a grid of at most `cells` by `cells`, interpolated to full size."""
    count, channels, height, width = like.shape
    coarse = like.new_empty(count, channels, min(cells, height), min(cells, width)).normal_()
    return functional.interpolate(coarse, (height, width), mode="bilinear")


def cosine_fade(progress: float, last: float) -> float:
    """A factor that falls from one to `last` as progress goes from 0 to 1."""
    return last + (1 - last) * math.cos(progress * math.pi / 2) ** 2
