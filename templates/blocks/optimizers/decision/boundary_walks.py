"""Attacks that start from a success and walk along the decision boundary towards the image."""

import itertools
import math
from collections.abc import Generator, Iterator

import torch
from torch import Tensor

from advgen.templates.blocks.core.tensors import euclidean, grid_noise, orthogonal_unit, unit
from advgen.templates.blocks.optimizers.decision.origins import (
    Origin,
    move_if_met,
    size_of,
    walk_from,
)
from advgen.templates.blocks.problem import Problem
from advgen.templates.blocks.rows import UNSET, Rows, Table, choose, per_row, record

BISECTIONS = 7  # to get back to the boundary
PROBE_LENGTH = 0.17  # as a share of the perturbation's


def informative_noise(delta: Tensor, asked: int, detail: float) -> Tensor:
    """A unit vector in about as many dimensions as `asked` answers of one bit can pin down.

    It is strongest where `delta` has grown, since the model has been sensitive there.
    """
    # A grid of varying size, so that successive probes do not stay in one subspace.
    cells = (
        detail * math.sqrt((asked + 100) / delta.shape[1]) * (0.5 + torch.rand((), device="cpu"))
    )
    energy = delta.square().mean(1, keepdim=True)
    emphasis = (1 + energy / energy.mean((2, 3), keepdim=True).clamp(min=1e-30)).sqrt()
    return unit(grid_noise(delta, math.ceil(cells)) * emphasis)


@record
class Votes(Table):
    weighted: Tensor  # the sum of the probes' noise, each with the sign of its answer
    drift: Tensor  # the same sum without the signs
    balance: Tensor  # the sum of the signs
    axis: Tensor
    scale: Tensor


def boundary_normal(
    problem: Problem,
    rows: Rows,
    asked: int,
    draws: int,
    detail: float,
    axis: Tensor | None = None,
    scale: Tensor | None = None,
) -> Generator[None, None, Tensor]:
    """Returns the direction, at right angles to `rows.delta`, in which success lies.

    With `scale`, it is in coordinates that are divided by that, and at right angles to `axis`.
    """
    weighted, drift = torch.zeros_like(rows.delta), torch.zeros_like(rows.delta)
    balance = torch.zeros_like(rows.radius)
    axis, scale = (rows.delta, balance + 1) if axis is None or scale is None else (axis, scale)
    votes = rows.track(
        Votes(weighted=weighted, drift=drift, balance=balance, axis=axis, scale=scale)
    )
    for _ in range(draws):
        noise = orthogonal_unit(informative_noise(votes.axis, asked, detail), votes.axis)
        probe = rows.delta.addcmul(votes.scale * euclidean(votes.axis), noise, value=PROBE_LENGTH)
        met = problem.evaluate(rows, probe.clamp_(rows.low, rows.high)).met > 0
        vote = per_row(2.0 * met - 1)
        votes.weighted.addcmul_(vote, noise)
        votes.drift += noise
        votes.balance += vote
        yield
    # Votes that lean one way say more about the distance to the boundary than about its normal.
    return votes.weighted - votes.drift * votes.balance / (draws + 1)


@record
class Radii(Table):
    pivot: Tensor  # the point that is projected onto each ball
    inner: Tensor
    outer: Tensor


def back_to_boundary(problem: Problem, rows: Rows, least: Tensor) -> Iterator[None]:
    """Bisect on the radius, from `least` up, of the ball onto which `rows.delta` is projected."""
    state = rows.track(Radii(pivot=rows.delta, inner=least, outer=size_of(problem, rows)))
    for _ in range(BISECTIONS):
        middle = (state.inner + state.outer) / 2
        trial = problem.distance.project(state.pivot, rows.ball.resized(middle))
        hit = move_if_met(problem, rows, trial)
        state.inner, state.outer = state.inner.where(hit, middle), middle.where(hit, state.outer)
        yield


def on_semicircle(delta: Tensor, side: Tensor, angle: Tensor) -> Tensor:
    """A point of the circle whose diameter is `delta`: the wider the angle, the shorter it is."""
    return angle.cos() * (angle.cos() * delta + angle.sin() * euclidean(delta) * side)


@record
class RandomArc(Table):
    angle: Tensor
    side: Tensor
    retry: Tensor  # whether to try the mirror image of the last step


def boundary_walk(
    problem: Problem, rows: Rows, *, origin: Origin, steps: int = 5000, detail: float = 1.0
) -> Iterator[None]:
    """Random steps, sideways and inwards, whose size keeps about a quarter of them successful."""

    def walk() -> Iterator[None]:
        yield from back_to_boundary(problem, rows, 0.5 * size_of(problem, rows))
        angle = torch.full_like(rows.radius, 0.1)
        arc = rows.track(RandomArc(angle=angle, side=torch.zeros_like(rows.delta), retry=angle < 0))
        for asked in itertools.count():
            # Where a step left the goal, its mirror image probably does not.
            fresh = informative_noise(rows.delta, asked, detail)
            arc.side = orthogonal_unit(choose(arc.retry, -arc.side, fresh), rows.delta)
            hit = move_if_met(problem, rows, on_semicircle(rows.delta, arc.side, arc.angle))
            arc.retry = ~hit & ~arc.retry
            arc.angle = (arc.angle * torch.where(hit, 1.2, 0.94)).clamp(3e-3, 0.5)
            yield

    return walk_from(problem, rows, origin, walk(), steps)


@record
class Semicircle(Table):
    angle: Tensor  # the widest that is known to meet the goal
    widest: Tensor = UNSET  # the widest that will be tried
    diameter: Tensor = UNSET
    side: Tensor = UNSET


def semicircle_walk(
    problem: Problem,
    rows: Rows,
    *,
    origin: Origin,
    steps: int = 5000,
    draws: int = 20,
    detail: float = 1.0,
) -> Iterator[None]:
    """Estimate the boundary's normal, then bisect along a semicircle that leaves along it.

    Where the boundary is flat, the semicircle meets it at the nearest point in their plane.
    """

    def walk() -> Iterator[None]:
        # From deep inside a narrow region, a semicircle would leave it before getting much nearer.
        yield from back_to_boundary(problem, rows, 0.5 * size_of(problem, rows))
        arc, asked = rows.track(Semicircle(angle=torch.full_like(rows.radius, 0.5))), 0
        for count in itertools.count(1):
            probes = math.ceil(draws * count**0.25)
            normal = yield from boundary_normal(problem, rows, asked, probes, detail)
            arc.diameter, arc.side = rows.delta, orthogonal_unit(normal, rows.delta)
            arc.widest, arc.angle = (2 * arc.angle).clamp(0.1, 1.2), 0 * arc.angle
            for halvings in range(1, 6):
                angle = arc.angle + arc.widest / 2**halvings
                hit = move_if_met(problem, rows, on_semicircle(arc.diameter, arc.side, angle))
                arc.angle = angle.where(hit, arc.angle)
                yield
            asked += probes + 5

    return walk_from(problem, rows, origin, walk(), steps)


@record
class Jump(Table):
    start: Tensor
    size: Tensor  # of the perturbation at the start
    step: Tensor


def hop_skip_jump(
    problem: Problem,
    rows: Rows,
    *,
    origin: Origin,
    steps: int = 5000,
    draws: int = 20,
    detail: float = 1.0,
) -> Iterator[None]:
    """Bisect to the boundary, estimate its normal there, and jump along that."""

    def walk() -> Iterator[None]:
        asked = 0
        yield from back_to_boundary(problem, rows, torch.zeros_like(rows.radius))
        for count in itertools.count(1):
            probes = math.ceil(draws * count**0.25)
            normal = yield from boundary_normal(problem, rows, asked, probes, detail)
            size = size_of(problem, rows)
            ball = rows.ball.resized(size)
            # The probes cannot see the normal's part along `delta`. Without it, a step under Linf
            # or L1 would lead to the nearest point under L2.
            normal = unit(normal) + 0.6 * unit(rows.delta)
            direction = problem.distance.steepest(-normal, rows.delta, ball)
            jump = rows.track(Jump(start=rows.delta, size=size, step=direction * size / count**0.5))
            for _ in range(2):
                hit = move_if_met(problem, rows, jump.start + jump.step)
                jump.step = jump.step * torch.where(hit, 1.2, 0.3)
                yield
            yield from back_to_boundary(problem, rows, 0.7 * jump.size)
            asked += probes + 9

    return walk_from(problem, rows, origin, walk(), steps)
