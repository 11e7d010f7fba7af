"""Reading images and goals at other coordinates."""

import itertools
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from advgen.templates.blocks.core.targets import normalised_weights
from advgen.templates.blocks.rows import Rows


def pixel_coordinates(images: Tensor) -> Tensor:
    """The row and the column of each pixel: (1, 2, H, W)."""
    spans = [torch.arange(side, device=images.device) for side in images.shape[2:]]
    return torch.stack(torch.meshgrid(spans, indexing="ij"))[None].to(images.dtype)


def interpolate_at(table: Tensor, places: Tensor) -> Tensor:
    """A table (N, C, *sides), interpolated linearly at places (N, len(sides), H, W).

    Unlike `grid_sample`, it is exact at whole places and has second derivatives.
    """
    axes: list[list[tuple[Tensor, Tensor]]] = []
    for place, side in zip(places.flatten(2).split(1, 1), table.shape[2:], strict=True):
        inside = place.where((place >= 0) & (place <= side - 1), place.detach().clamp(0, side - 1))
        below = inside.detach().long().clamp(0, max(side - 2, 0))
        stride = table.shape[3 + len(axes) :].numel()
        above = (below + 1).clamp(max=side - 1)
        axes.append([(below * stride, 1 - (inside - below)), (above * stride, inside - below)])
    values, found = table.flatten(2), table.new_zeros(())
    for corner in itertools.product(*axes):
        index, weight = corner[0]
        for offset, share in corner[1:]:
            index, weight = index + offset, weight * share
        found = found + weight * values.gather(2, index.expand(*table.shape[:2], -1))
    return found.unflatten(2, places.shape[2:])


def interpolate_on_black(images: Tensor, places: Tensor) -> Tensor:
    return interpolate_at(functional.pad(images, (1, 1, 1, 1)), places + 1)


def affine_coordinates(
    images: Tensor, angle: Tensor, offset: Tensor, zoom: Tensor | float
) -> Tensor:
    """Where each pixel comes from, after a turn and a zoom about the centre and then a move."""
    places = pixel_coordinates(images)
    centre = places[:, :, -1:, -1:] / 2
    down, right = ((places - centre - offset) / zoom).split(1, 1)
    cos, sin = angle.deg2rad().cos(), angle.deg2rad().sin()
    return centre + torch.cat([cos * down + sin * right, cos * right - sin * down], 1)


def with_moved_labels(rows: Rows, places: Tensor) -> Rows:
    """The rows with any maps moved like the scene. What enters the frame weighs nothing."""
    height, width = places.shape[2:]
    shape = len(places), height, width
    maps = {name: column for name, column in rows.columns().items() if column.shape == shape}
    if not maps:
        return rows
    down, right = places.round().long().unbind(1)
    inside = (down >= 0) & (down < height) & (right >= 0) & (right < width)
    source = (inside * (down * width + right)).flatten(1)
    moved: dict[str, Any] = {
        name: column.flatten(1).gather(1, source).view(shape) for name, column in maps.items()
    }
    moved["weight"] = normalised_weights(moved["weight"] * inside)
    return replace(rows, **moved)
