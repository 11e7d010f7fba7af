"""Spaces that move pixels or map colours. Each is bounded by the Linf ball of its parameters."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from advgen.templates.blocks.problem import Objective, Problem
from advgen.templates.blocks.rows import Rows, choose
from advgen.templates.blocks.spaces import clip
from advgen.templates.blocks.targets import shares


def pixel_places(images: Tensor) -> Tensor:
    """The row and the column of each pixel: (1, 2, H, W)."""
    spans = [torch.arange(side, device=images.device) for side in images.shape[2:]]
    return torch.stack(torch.meshgrid(spans, indexing="ij"))[None].to(images.dtype)


def looked_up(table: Tensor, places: Tensor) -> Tensor:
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


def on_black(images: Tensor, places: Tensor) -> Tensor:
    return looked_up(functional.pad(images, (1, 1, 1, 1)), places + 1)


def turned_places(images: Tensor, angle: Tensor, offset: Tensor, zoom: Tensor | float) -> Tensor:
    """Where each pixel comes from, after a turn and a zoom about the centre and then a move."""
    places = pixel_places(images)
    centre = places[:, :, -1:, -1:] / 2
    down, right = ((places - centre - offset) / zoom).split(1, 1)
    cos, sin = angle.deg2rad().cos(), angle.deg2rad().sin()
    return centre + torch.cat([cos * down + sin * right, cos * right - sin * down], 1)


class FlowField:
    """Each pixel takes the colour at a place nearby; delta is the way there, down and right."""

    def bounds(self, x: Tensor) -> tuple[Tensor, Tensor]:
        far = x.new_full((len(x), 2, *x.shape[2:]), max(x.shape[2:]))
        return -far, far

    def render(self, x: Tensor, delta: Tensor) -> Tensor:
        return clip(looked_up(x, pixel_places(x) + delta))


class RigidMotion:
    """Delta is a turn anticlockwise, a move down and a move right, all counted in degrees."""

    def __init__(self, *, pixels_per_degree: float = 0.1) -> None:
        self.pixels_per_degree = pixels_per_degree

    def bounds(self, x: Tensor) -> tuple[Tensor, Tensor]:
        half_turn = x.new_full((len(x), 3, 1, 1), 180)
        return -half_turn, half_turn

    def render(self, x: Tensor, delta: Tensor) -> Tensor:
        offset = self.pixels_per_degree * delta[:, 1:]
        return clip(on_black(x, turned_places(x, delta[:, :1], offset, 1)))


class ColourMap:
    """Equal colours change equally: delta is a table of changes over the first three channels."""

    def __init__(self, *, knots: int = 16) -> None:
        self.knots = knots

    def bounds(self, x: Tensor) -> tuple[Tensor, Tensor]:
        ones = x.new_ones(*x.shape[:2], self.knots, self.knots ** (min(x.shape[1], 3) - 1))
        return -ones, ones

    def render(self, x: Tensor, delta: Tensor) -> Tensor:
        table = delta.reshape(*x.shape[:2], *[self.knots] * min(x.shape[1], 3))
        return clip(x + looked_up(table, x[:, :3] * (self.knots - 1)))


def with_moved_labels(rows: Rows, places: Tensor) -> Rows:
    """The rows with their label maps moved like the scene. What enters the frame weighs nothing."""
    height, width = places.shape[2:]
    if rows.labels.shape[1:] != (height, width):
        return rows
    down, right = places.round().long().unbind(1)
    inside = (down >= 0) & (down < height) & (right >= 0) & (right < width)
    source = (inside * (down * width + right)).flatten(1)
    moved = {
        name: column.flatten(1).gather(1, source).view(inside.shape)
        for name, column in vars(rows).items()
        if column.shape == inside.shape
    }
    return Rows(**vars(rows) | moved | {"weight": shares(moved["weight"] * inside)})


def labels_follow(problem: Problem, rows: Rows, images: Tensor, *, objective: Objective) -> Rows:
    """A warp moves the scene, so the labels move too. Warping a map of places tells how."""
    scale = max(images.shape[2:])
    chart = functional.pad(pixel_places(images) / scale, (0, 0, 0, 0, 0, 1), value=1)
    moved = problem.space.render(chart.expand(len(images), -1, -1, -1), rows.delta.detach())
    places = torch.where(moved[:, 2:] > 0.5, scale * moved[:, :2] / moved[:, 2:], -1)
    return objective(problem, with_moved_labels(rows, places), images)


def smooth_flow(
    problem: Problem, rows: Rows, images: Tensor, *, objective: Objective, stiffness: float = 0.05
) -> Rows:
    """Adds the mean distance between the flows of neighbouring pixels."""
    outcome = objective(problem, rows, images)
    for axis in 2, 3:
        apart = (rows.delta.diff(dim=axis).square().sum(1) + 1e-8).sqrt()
        outcome.loss = outcome.loss + stiffness * apart.sum((1, 2)) / rows.delta[0, 0].numel()
    return outcome


class ScatteredPoints:
    """For three parameters: the ball's corners, edges and faces; then anywhere or near the best."""

    waiting: Sequence[tuple[int, ...]] = ()

    def first(self, problem: Problem, rows: Rows) -> Tensor:
        grid = itertools.product((-1, 0, 1), repeat=3)
        self.waiting = sorted(filter(any, grid), key=lambda point: -point.count(0))
        return torch.zeros_like(rows.low)

    def mutate(self, problem: Problem, rows: Rows, progress: float) -> Tensor:
        if self.waiting:
            point = rows.low.new_tensor(self.waiting[-1]).view(3, 1, 1)
            self.waiting = self.waiting[:-1]
            return problem.distance.project(rows.radius * point, rows)
        anywhere = rows.radius * torch.empty_like(rows.low).uniform_(-1.4, 1.4)
        nearby = rows.delta + rows.radius * 0.3 * (1.1 - progress) * torch.randn_like(rows.low)
        is_local = torch.rand_like(rows.met) < 0.6 * progress
        return problem.distance.project(choose(is_local, nearby, anywhere), rows)
