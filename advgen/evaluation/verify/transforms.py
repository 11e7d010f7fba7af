"""Regions and attention-based measures, in float64 and by other means than the attacks'."""

import math
from typing import Any

import numpy
import torch
from scipy import ndimage, signal
from torch import Tensor

from advgen.evaluation.errors import InputError
from advgen.ontology.spec import Spec
from advgen.synthesizer.filling import ATTENTION, LP, SPATIAL

EDGES = (0, 1), (1, 0), (1, 1), (1, -1)  # the order of a transport's flows in its delta


def region_of(spec: Spec, height: int, width: int) -> Tensor:
    """Where pixels may change, as (H, W)."""
    stated = spec.values(SPATIAL)
    if mask := stated.get("mask"):
        if (mask.height, mask.width) != (height, width):
            raise InputError(
                f"the mask is {mask.height}x{mask.width}, but the images are {height}x{width}"
            )
        return torch.from_numpy(mask.array() != 0)
    boxes = stated.get("boxes", [(0, 0, height, width)])
    if "area" in stated:
        side = min(height, width, max(1, int(math.sqrt(stated["area"] * height * width + 1e-6))))
        boxes = [((height - side) // 2, (width - side) // 2, side, side)]
    inside = numpy.zeros((height, width), bool)
    for top, left, rows, columns in boxes:
        if top + rows > height or left + columns > width:
            box = [top, left, rows, columns]
            raise InputError(f"the box {box} reaches beyond the images, which are {height}x{width}")
        inside[top:, left:][:rows, :columns] = True
    return torch.from_numpy(inside)


def dissimilarity(x: Tensor, other: Tensor) -> Tensor:
    """1 - SSIM as Wang et al. define it, as the mean over channels."""

    def local(images: Tensor) -> Tensor:
        values = images.numpy()
        for axis in 2, 3:
            window = signal.windows.gaussian(min(11, values.shape[axis]), 1.5)
            patches = numpy.lib.stride_tricks.sliding_window_view(values, len(window), axis)
            values = patches @ (window / window.sum())
        return torch.from_numpy(values)

    a, b = local(x), local(other)
    variances, covariance = local(x**2 + other**2) - a**2 - b**2, local(x * other) - a * b
    index = (2 * a * b + 1e-4) * (2 * covariance + 9e-4) / (a**2 + b**2 + 1e-4) / (variances + 9e-4)
    return 1 - index.mean((1, 2, 3))


def identity_places(height: int, width: int) -> Tensor:
    return torch.from_numpy(numpy.indices((height, width))).double()


def similarity_places(
    shape: tuple[int, ...], degrees: Tensor, offset: Tensor, zoom: Tensor | float = 1
) -> Tensor:
    """The source (N, 2, H, W) of each pixel, after a turn and a zoom and then a move (N, 2)."""
    rows, columns = identity_places(*shape)
    centre = complex(shape[1] - 1, shape[0] - 1) / 2
    moved = torch.complex(offset[:, 1], offset[:, 0]).view(-1, 1, 1)
    undo = (torch.exp(1j * degrees.deg2rad()) / zoom).view(-1, 1, 1)
    source = (torch.complex(columns, rows) - centre - moved) * undo + centre
    return torch.stack([source.imag, source.real], 1)


def source_places(spec: Spec, delta: Tensor, height: int, width: int) -> Tensor:
    """Where a warp takes each pixel from."""
    stated, still = spec.values(ATTENTION), identity_places(height, width)
    if stated["measure"] == "flow":
        places = (still + delta).clamp(min=0).minimum(still[:, -1:, -1:])
    else:
        offset = stated["pixels_per_degree"] * delta[:, 1:, 0, 0]
        places = similarity_places((height, width), delta[:, 0, 0, 0], offset)
    return places.where(region_of(spec, height, width), still)


def resampled(tables: Tensor, places: Tensor) -> Tensor:
    """Linear interpolation of each channel, with zero outside."""
    images = [
        [ndimage.map_coordinates(each, at, order=1, mode="grid-constant") for each in table]
        for table, at in zip(tables.numpy(), places.numpy(), strict=True)
    ]
    return torch.from_numpy(numpy.array(images))


def rendered(spec: Spec, x: Tensor, delta: Tensor) -> tuple[Tensor, Tensor]:
    """The images that delta stands for, and its size in the measure's unit."""
    measure, (height, width) = spec.values(ATTENTION)["measure"], x.shape[2:]
    if measure == "wasserstein":
        return _transported(spec, x, delta)
    if measure == "colour":
        keys, knots = x[:, :3], delta.shape[2]
        table = delta.reshape(*x.shape[:2], *[knots] * keys.shape[1])
        changed = (x + resampled(table, keys * (knots - 1))).clamp(0, 1)
        images = changed.where(region_of(spec, height, width), x)
    else:
        images = resampled(x, source_places(spec, delta, height, width))
    return images, delta.abs().flatten(1).amax(1)


def _transported(spec: Spec, x: Tensor, delta: Tensor) -> tuple[Tensor, Tensor]:
    """Carry out the plan edge by edge. Its work is an upper bound on the Wasserstein distance."""
    height, width = x.shape[2:]
    rows, columns = identity_places(height, width).long().flatten(1)
    down, right = (rows.new_tensor(each)[:, None] for each in zip(*EDGES, strict=True))
    exists = (rows + down < height) & (columns + right >= 0) & (columns + right < width)
    near = (rows * width + columns).expand_as(exists)
    far = torch.where(exists, near + down * width + right, near).flatten()
    length = (down**2 + right**2).double().sqrt().expand_as(exists).flatten()
    values, mass = x.flatten(2), x.sum((1, 2, 3))
    flux = delta.reshape(*x.shape[:2], -1) * mass.view(-1, 1, 1) / length * exists.flatten()
    giver, taker = near.flatten().where(flux > 0, far), far.where(flux > 0, near.flatten())
    room = region_of(spec, height, width).flatten() * spec.values(LP).get("eps", 1.0)

    def collected(pixel: Tensor, amount: Tensor) -> Tensor:
        return torch.zeros_like(values).scatter_add_(2, pixel, amount)

    def share(pixel: Tensor, has: Tensor) -> Tensor:
        asked = collected(pixel, flux.abs())
        return (has.minimum(room) / (asked + 1e-12)).clamp(max=1).gather(2, pixel)

    moved = flux.abs() * share(giver, values).minimum(share(taker, 1 - values))
    images = values + collected(taker, moved) - collected(giver, moved)
    return images.view_as(x), (moved * length).sum((1, 2)) / mass.clamp(min=1e-30)


def delta_of(result: Any, count: int) -> Tensor | None:
    """An attack's delta, with a row for each image, if it returned one."""
    delta = getattr(result, "delta", None)
    if not isinstance(delta, Tensor):
        return None
    return delta.detach().cpu().double().expand(count, *delta.shape[1:])
