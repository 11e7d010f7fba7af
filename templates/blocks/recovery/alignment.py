"""Finding how a picture was mirrored, resized, cropped or padded, from it and the result."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

COARSE_SIDE = 64  # all sizes are tried at this resolution, and only the best at the full one
LEAST_ZOOM = 0.6
MOST_ZOOM = 1.5


class Placement(NamedTuple):
    likeness: float
    is_mirrored: bool
    size: tuple[int, int]
    top: int
    left: int


def resized_to(size: Iterable[int], pictures: Tensor) -> Tensor:
    size = tuple(size)
    if pictures.shape[2:] == size:
        return pictures
    return functional.interpolate(pictures, size, mode="bilinear", antialias=True)


def fine_detail(pictures: Tensor) -> Tensor:
    """Grey, and without the smooth part, which looks alike under any small shift."""
    grey = pictures.detach().float().mean(1, keepdim=True)
    return grey - functional.avg_pool2d(grey, 3, 1, 1, count_include_pad=False)


def detail_likeness(pictures: Tensor, results: Tensor) -> Tensor:
    """Near 1 for each picture that lies as its result does."""
    first, second = (fine_detail(each).flatten(1) for each in (pictures, results))
    return functional.cosine_similarity(first, second).abs()


def aligned_with(result: Tensor, picture: Tensor) -> Tensor:
    """The picture, moved to where it lies in the result. Both have the shape (1, C, H, W)."""
    (height, width), source = result.shape[2:], picture.detach()
    shrink = min(1.0, COARSE_SIDE / max(height, width))
    coarse = resized_to((round(shrink * height), round(shrink * width)), result)
    heights = range(math.ceil(LEAST_ZOOM * coarse.shape[2]), int(MOST_ZOOM * coarse.shape[2]) + 1)
    aspects = {width / height, picture.shape[3] / picture.shape[2]}
    small = resized_to((min(side, 2 * COARSE_SIDE) for side in source.shape[2:]), source)
    best = best_placement(coarse, small, heights, aspects, (False, True))
    if shrink < 1:
        middle, reach = round(best.size[0] / shrink), math.ceil(1 / shrink)
        heights = range(middle - reach, middle + reach + 1)
        best = best_placement(result, source, heights, aspects, (best.is_mirrored,))
    moved = resized_to(best.size, picture.flip(3) if best.is_mirrored else picture)
    right, bottom = width - best.size[1] - best.left, height - best.size[0] - best.top
    return functional.pad(moved, (best.left, right, best.top, bottom))


def best_placement(
    result: Tensor,
    picture: Tensor,
    heights: range,
    aspects: set[float],
    mirrorings: tuple[bool, ...],
) -> Placement:
    """A cross-correlation tries all shifts at once."""
    sizes = [(each, max(1, round(each * aspect))) for each in heights for aspect in sorted(aspects)]
    canvas = [2 * side for side in result.shape[2:]]
    spectrum, found = torch.fft.rfft2(fine_detail(result)[0, 0], canvas), []
    for size in sizes:
        detail = fine_detail(resized_to(size, picture))[0, 0]
        overlap = min(size[0], result.shape[2]) * min(size[1], result.shape[3])
        strength = float(detail.square().mean() * overlap) ** 0.5 + 1e-12
        for is_mirrored in mirrorings:
            own = torch.fft.rfft2(detail.flip(1) if is_mirrored else detail, canvas)
            peak, place = torch.fft.irfft2(spectrum * own.conj(), canvas).flatten().max(0)
            top, left = (
                shift if shift < side // 2 else shift - side
                for shift, side in zip(divmod(int(place), canvas[1]), canvas, strict=True)
            )
            if -top < size[0] and -left < size[1]:
                found.append(Placement(float(peak) / strength, is_mirrored, size, top, left))
    return max(found, default=Placement(0.0, False, sizes[0], 0, 0))
