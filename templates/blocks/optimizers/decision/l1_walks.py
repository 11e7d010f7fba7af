"""Walks along the decision boundary towards the smallest change under L1."""

import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from advgen.templates.blocks.core.tensors import euclidean, orthogonal_unit, total
from advgen.templates.blocks.optimizers.decision.boundary_walks import (
    BISECTIONS,
    Radii,
    back_to_boundary,
    boundary_normal,
    semicircle_walk,
)
from advgen.templates.blocks.optimizers.decision.origins import (
    Origin,
    move_if_met,
    size_of,
    walk_from,
)
from advgen.templates.blocks.problem import Problem
from advgen.templates.blocks.rows import UNSET, Rows, Table, choose, record

WEIGHT_FLOOR = 1.0  # times the mean weight, so that an unchanged value can still come into use
NORMAL_DECAY = 0.95  # of the earlier estimates of the normal
SHRINKAGE = 2.0  # the soft threshold of the first steps, in mean sizes of a value
FADE = 30  # the steps after which it is halved, since it also holds back values that are needed
CORNER_EVERY = 150  # queries


@record
class WeightedArc(Table):
    normal: Tensor
    angle: Tensor  # the widest that is known to meet the goal
    widest: Tensor = UNSET  # the widest that will be tried
    start: Tensor = UNSET
    side: Tensor = UNSET
    scale: Tensor = UNSET


def free_weights(rows: Rows) -> Tensor:
    """The size of each value's change, less for a value that is near the end of its range."""
    room = torch.where(rows.delta > 0, rows.high, -rows.low).clamp(min=1e-30)
    size = rows.delta.abs()
    weights = size * (1 - size / room).clamp(min=0.02)
    return weights * total(size) / total(weights).clamp(min=1e-30)


def on_shrunk_arc(arc: WeightedArc, rows: Rows, angle: Tensor, shrinkage: float) -> Tensor:
    """A point whose L1 norm is cos(angle) times the start's, and whose small values are zero."""
    mean = arc.start.abs().mean((1, 2, 3), keepdim=True)
    point = angle.cos() * arc.start + angle.sin() * arc.side
    point = point.sign() * (point.abs() - shrinkage * angle.sin() * mean).relu()
    point = point.clamp(rows.low, rows.high)
    return point * angle.cos() * mean / point.abs().mean((1, 2, 3), keepdim=True).clamp(min=1e-30)


def reweighted_walk(
    problem: Problem,
    rows: Rows,
    *,
    origin: Origin,
    steps: int = 5000,
    draws: int = 14,
    detail: float = 1.0,
) -> Iterator[None]:
    """Walk as under L2, in coordinates that are divided by the root of each value's change.

    There the squared L2 norm is the L1 norm, as in iteratively reweighted least squares. The
    probes then go to the few values that matter, and the others fade out.
    """

    def walk() -> Iterator[None]:
        yield from back_to_boundary(problem, rows, 0.5 * size_of(problem, rows))
        angle, asked = torch.full_like(rows.radius, 0.4), 0
        arc = rows.track(WeightedArc(normal=torch.zeros_like(rows.delta), angle=angle))
        for count in itertools.count(1):
            weights, probes = free_weights(rows), math.ceil(draws * count**0.25)
            floor = WEIGHT_FLOOR * weights.mean((1, 2, 3), keepdim=True)
            arc.scale = (weights + floor).clamp(min=1e-30).sqrt()
            axis = arc.scale * rows.delta.sign()  # along which the L1 norm grows
            normal = yield from boundary_normal(
                problem, rows, asked, probes, detail, axis, arc.scale
            )
            arc.start, arc.normal = rows.delta, NORMAL_DECAY * arc.normal + normal
            axis = arc.scale * rows.delta.sign()
            arc.side = arc.scale * euclidean(axis) * orthogonal_unit(arc.normal, axis)
            arc.widest, arc.angle = (2 * arc.angle).clamp(0.1, 1.2), 0 * arc.angle
            shrinkage = SHRINKAGE / (1 + count / FADE)
            for halvings in range(1, 6):
                angle = arc.angle + arc.widest / 2**halvings
                hit = move_if_met(problem, rows, on_shrunk_arc(arc, rows, angle, shrinkage))
                arc.angle = angle.where(hit, arc.angle)
                yield
            asked += probes + 5

    return walk_from(problem, rows, origin, walk(), steps)


def corner_walk(
    problem: Problem, rows: Rows, *, origin: Origin, steps: int = 5000
) -> Iterator[None]:
    """Walk to the nearest point under L2, and try the corners of L1 balls in its direction.

    Where the boundary is flat, that direction is its normal, and such a corner is the optimum.
    """

    def walk() -> Iterator[None]:
        for count, _ in enumerate(semicircle_walk(problem, rows, origin=origin, steps=steps), 1):
            yield
            if count % CORNER_EVERY:
                continue
            size = size_of(problem, rows)
            state = rows.track(Radii(pivot=-rows.delta, inner=0 * size, outer=size))
            for _ in range(BISECTIONS + 2):
                ball = rows.ball.resized((state.inner + state.outer) / 2)
                corner = ball.radius * problem.distance.steepest(state.pivot, rows.delta, ball)
                met = problem.evaluate(rows, corner.clamp_(rows.low, rows.high)).met
                state.inner = choose(met > 0, state.inner, ball.radius)
                state.outer = choose(met > 0, ball.radius, state.outer)
                yield

    return itertools.islice(walk(), int(steps) + 1)
