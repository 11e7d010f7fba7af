"""Attacks that start from a success and walk along the decision boundary towards the image."""

import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from advgen.templates.blocks.decisions import (
    Origin,
    boundary_normal,
    euclidean,
    informative_noise,
    move_if_met,
    sideways,
)
from advgen.templates.blocks.distances import unit
from advgen.templates.blocks.problem import Problem
from advgen.templates.blocks.rows import Rows, choose


def walk_from(
    problem: Problem, rows: Rows, origin: Origin, walk: Iterator[None], steps: int
) -> Iterator[None]:
    """A first success, for at most a tenth of a long search; then an endless walk, cut short."""
    tries = max(steps // 10, min(steps // 2, 30), 1)
    return itertools.islice(itertools.chain(origin(problem, rows, tries), walk), int(steps) + 1)


def with_radius(rows: Rows, radius: Tensor) -> Rows:
    return Rows(**vars(rows) | {"radius": radius})


def size_of(problem: Problem, rows: Rows) -> Tensor:
    return problem.distance.size(rows.delta, rows).view(-1, 1, 1, 1)


def back_to_boundary(problem: Problem, rows: Rows, least: Tensor) -> Iterator[None]:
    """Bisect on the radius, from `least` up, of the ball onto which `rows.delta` is projected."""
    rows.pivot, rows.inner, rows.outer = rows.delta, least, size_of(problem, rows)
    for _ in range(7):
        middle = (rows.inner + rows.outer) / 2
        trial = problem.distance.project(rows.pivot, with_radius(rows, middle))
        hit = move_if_met(problem, rows, trial)
        rows.inner, rows.outer = rows.inner.where(hit, middle), middle.where(hit, rows.outer)
        yield


def on_semicircle(delta: Tensor, side: Tensor, angle: Tensor) -> Tensor:
    """A point of the circle whose diameter is `delta`: the wider the angle, the shorter it is."""
    return angle.cos() * (angle.cos() * delta + angle.sin() * euclidean(delta) * side)


def boundary_walk(
    problem: Problem, rows: Rows, *, origin: Origin, steps: int = 5000, detail: float = 1.0
) -> Iterator[None]:
    """Random steps, sideways and inwards, whose size keeps about a quarter of them successful."""

    def walk() -> Iterator[None]:
        yield from back_to_boundary(problem, rows, 0.5 * size_of(problem, rows))
        rows.angle = torch.full_like(rows.radius, 0.1)
        rows.side, rows.retry = torch.zeros_like(rows.delta), rows.angle < 0
        for asked in itertools.count():
            # Where a step left the goal, its mirror image probably does not.
            fresh = informative_noise(rows.delta, asked, detail)
            rows.side = sideways(choose(rows.retry, -rows.side, fresh), rows.delta)
            hit = move_if_met(problem, rows, on_semicircle(rows.delta, rows.side, rows.angle))
            rows.retry = ~hit & ~rows.retry
            rows.angle = (rows.angle * torch.where(hit, 1.2, 0.94)).clamp(3e-3, 0.5)
            yield

    return walk_from(problem, rows, origin, walk(), steps)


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
        rows.angle, asked = torch.full_like(rows.radius, 0.5), 0
        for count in itertools.count(1):
            probes = math.ceil(draws * count**0.25)
            yield from boundary_normal(problem, rows, asked, probes, detail)
            rows.pivot, rows.side = rows.delta, sideways(rows.normal, rows.delta)
            rows.widest, rows.angle = (2 * rows.angle).clamp(0.1, 1.2), 0 * rows.angle
            for halvings in range(1, 6):
                angle = rows.angle + rows.widest / 2**halvings
                hit = move_if_met(problem, rows, on_semicircle(rows.pivot, rows.side, angle))
                rows.angle = angle.where(hit, rows.angle)
                yield
            asked += probes + 5

    return walk_from(problem, rows, origin, walk(), steps)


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
            yield from boundary_normal(problem, rows, asked, probes, detail)
            rows.before = size_of(problem, rows)
            ball = with_radius(rows, rows.before)
            # The probes cannot see the normal's part along `delta`. Without it, a step under Linf
            # or L1 would lead to the nearest point under L2.
            normal = unit(rows.normal) + 0.6 * unit(rows.delta)
            direction = problem.distance.steepest(-normal, rows.delta, ball)
            rows.jump = direction * rows.before / count**0.5
            rows.pivot = rows.delta
            for _ in range(2):
                hit = move_if_met(problem, rows, rows.pivot + rows.jump)
                rows.jump = rows.jump * torch.where(hit, 1.2, 0.3)
                yield
            yield from back_to_boundary(problem, rows, 0.7 * rows.before)
            asked += probes + 9

    return walk_from(problem, rows, origin, walk(), steps)
