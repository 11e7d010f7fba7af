"""Spaces that move pixels or map colours. Each is bounded by the Linf ball of its parameters."""

import torch
from torch import Tensor
from torch.nn import functional

from advgen.templates.blocks.core.resampling import (
    affine_coordinates,
    interpolate_at,
    interpolate_on_black,
    pixel_coordinates,
    with_moved_labels,
)
from advgen.templates.blocks.core.tensors import clip
from advgen.templates.blocks.problem import Objective, Problem
from advgen.templates.blocks.rows import Outcome, Rows


class FlowField:
    """Each pixel takes the colour at a place nearby; delta is the way there, down and right."""

    def bounds(self, x: Tensor) -> tuple[Tensor, Tensor]:
        far = x.new_full((len(x), 2, *x.shape[2:]), max(x.shape[2:]))
        return -far, far

    def render(self, x: Tensor, delta: Tensor) -> Tensor:
        return clip(interpolate_at(x, pixel_coordinates(x) + delta))


class RigidMotion:
    """Delta is a turn anticlockwise, a move down and a move right, all counted in degrees."""

    def __init__(self, *, pixels_per_degree: float = 0.1) -> None:
        self.pixels_per_degree = pixels_per_degree

    def bounds(self, x: Tensor) -> tuple[Tensor, Tensor]:
        half_turn = x.new_full((len(x), 3, 1, 1), 180)
        return -half_turn, half_turn

    def render(self, x: Tensor, delta: Tensor) -> Tensor:
        offset = self.pixels_per_degree * delta[:, 1:]
        return clip(interpolate_on_black(x, affine_coordinates(x, delta[:, :1], offset, 1)))


class ColourMap:
    """Equal colours change equally: delta is a table of changes over the first three channels."""

    def __init__(self, *, knots: int = 16) -> None:
        self.knots = knots

    def bounds(self, x: Tensor) -> tuple[Tensor, Tensor]:
        ones = x.new_ones(*x.shape[:2], self.knots, self.knots ** (min(x.shape[1], 3) - 1))
        return -ones, ones

    def render(self, x: Tensor, delta: Tensor) -> Tensor:
        table = delta.reshape(*x.shape[:2], *[self.knots] * min(x.shape[1], 3))
        return clip(x + interpolate_at(table, x[:, :3] * (self.knots - 1)))


def labels_follow(problem: Problem, rows: Rows, images: Tensor, *, objective: Objective) -> Outcome:
    """A warp moves the scene, so the labels move too. Warping a map of places tells how."""
    scale = max(images.shape[2:])
    chart = functional.pad(pixel_coordinates(images) / scale, (0, 0, 0, 0, 0, 1), value=1)
    moved = problem.space.render(chart.expand(len(images), -1, -1, -1), rows.delta.detach())
    places = torch.where(moved[:, 2:] > 0.5, scale * moved[:, :2] / moved[:, 2:], -1)
    return objective(problem, with_moved_labels(rows, places), images)


def smooth_flow(
    problem: Problem, rows: Rows, images: Tensor, *, objective: Objective, stiffness: float = 0.05
) -> Outcome:
    """Adds the mean distance between the flows of neighbouring pixels."""
    outcome = objective(problem, rows, images)
    for axis in 2, 3:
        apart = (rows.delta.diff(dim=axis).square().sum(1) + 1e-8).sqrt()
        outcome.loss = outcome.loss + stiffness * apart.sum((1, 2)) / rows.delta[0, 0].numel()
    return outcome
