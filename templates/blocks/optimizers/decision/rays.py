"""Searches on labels that stay at the corners of a ball, where Linf and L0 have their optima."""

from collections.abc import Iterator

import torch
from torch import Tensor

from advgen.templates.blocks.constraints.norms import pooled
from advgen.templates.blocks.core.tensors import among_largest
from advgen.templates.blocks.optimizers.decision.origins import (
    Origin,
    move_if_met,
    size_of,
    walk_from,
)
from advgen.templates.blocks.problem import Problem
from advgen.templates.blocks.rows import Column, Rows, Table, record


def nth_block(like: Tensor, number: Tensor) -> Tensor:
    """For each row, a mask: one channel at a time, then its quarters, their quarters, and so on."""
    _, channels, height, width = like.shape
    levels = (max(height, width) - 1).bit_length() + 1
    sides = 2 ** torch.arange(levels, device=like.device)
    counts = channels * sides.clamp(max=height) * sides.clamp(max=width)
    ends = counts.cumsum(0)
    number = number % ends[-1]
    level = torch.bucketize(number, ends, right=True)
    down, across = sides[level].clamp(max=height), sides[level].clamp(max=width)
    block = number - (ends - counts)[level]
    channel, row, column = (torch.arange(n, device=like.device) for n in like.shape[1:])
    in_channel = channel[:, None, None] == block % channels
    in_row = row[:, None] * down // height == block // channels // across
    return in_channel & in_row & (column * across // width == block // channels % across)


@record
class Ray(Table):
    ray: Tensor
    reach: Tensor
    block: Tensor  # the number of the next block to flip
    cut: Tensor  # the share by which the ray is shortened after a success
    hit: Tensor  # whether the last trial met the goal


def ray_search(
    problem: Problem, rows: Rows, *, origin: Origin, steps: int = 5000
) -> Iterator[None]:
    """Flip the signs of ever smaller blocks. After each success, shorten the ray while it holds."""

    def walk() -> Iterator[None]:
        block = torch.zeros_like(rows.radius, dtype=torch.long)
        reach, cut = size_of(problem, rows), torch.full_like(rows.radius, 0.1)
        state = rows.track(Ray(ray=rows.delta, reach=reach, block=block, cut=cut, hit=block == 0))
        while True:
            # A value that the box or the start holds at zero has to be able to move, too.
            flipped = torch.where(state.ray > 0, -state.reach, state.reach)
            ray = state.ray.where(state.hit | ~nth_block(state.ray, state.block), flipped)
            reach = state.reach * (1 - state.cut * state.hit)
            hit = move_if_met(problem, rows, ray.clamp(-reach, reach))
            state.ray, state.reach = ray.where(hit, state.ray), reach.where(hit, state.reach)
            adapted = (state.cut * torch.where(hit, 2, 0.5)).clamp(0.01, 0.2)
            state.cut, state.block = adapted.where(state.hit, state.cut), state.block + ~state.hit
            state.hit = hit
            yield

    return walk_from(problem, rows, origin, walk(), steps)


def sparse_walk(
    problem: Problem, rows: Rows, *, origin: Origin, steps: int = 5000
) -> Iterator[None]:
    """Undo some changes, small ones first. To make up for it, enlarge the rest or add a few."""

    def walk() -> Iterator[None]:
        cut = rows.track(Column(values=torch.full_like(rows.radius, 0.2)))
        while True:
            size, worth = size_of(problem, rows), pooled(problem, rows.delta.abs())
            undone = (cut.values * size).ceil()
            kept = among_largest(worth * torch.rand_like(worth), size - undone)
            fresh = ((undone + 1) * (2 * torch.rand_like(size) - 1)).relu()
            added = among_largest(torch.rand_like(worth) * (worth == 0), fresh) & ~kept
            corner = rows.low.where(torch.rand_like(rows.low) < 0.5, rows.high)
            gain = 1 + torch.rand_like(size).square()
            hit = move_if_met(problem, rows, gain * rows.delta * kept + corner * added)
            cut.values = (cut.values * torch.where(hit, 1.3, 0.93)).clamp(1e-3, 0.5)
            yield

    return walk_from(problem, rows, origin, walk(), steps)
