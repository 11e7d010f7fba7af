"""Attacks that take the decision boundary for a plane and step onto it: DeepFool and FAB."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from advgen.templates.blocks.distances import total
from advgen.templates.blocks.losses import margin, own_and_rivals, rival_margin
from advgen.templates.blocks.problem import Estimator, Problem
from advgen.templates.blocks.rows import Rows, choose


def per_row(values: Tensor) -> Tensor:
    return values.view(-1, 1, 1, 1)


def step_to_plane(
    problem: Problem, rows: Rows, origin: Tensor, gradient: Tensor, excess: Tensor
) -> Tensor:
    """The shortest step within the box that takes a linear function from `excess` to zero."""
    gradient, wanted = gradient * per_row(excess.sign()), per_row(excess.abs())
    box = Rows(**vars(rows) | {"low": rows.low - origin, "high": rows.high - origin})
    last = gained = torch.zeros_like(wanted)
    box.radius, zero = last + 1e-6, torch.zeros_like(origin)
    # What the best step gains is concave in its length, so secants close in from below.
    for _ in range(7):
        step = box.radius * problem.distance.steepest(gradient, zero, box)
        gain = -total(gradient * step.clamp_(box.low, box.high))
        further = (wanted - gain) * (box.radius - last) / (gain - gained)
        last, gained = box.radius, gain
        box.radius = (last + further.nan_to_num(0, 0, 0)).clamp(min=1e-12)
    return step


def likeliest_rivals(problem: Problem, rows: Rows, count: int) -> Tensor:
    """The other classes that score highest on the clean images, as (N, count, 1, 1)."""
    scores = problem.model.in_chunks(lambda r: Rows(of=problem.model(r.x, r.index)), rows).of
    return own_and_rivals(scores, rows)[1].topk(min(count, scores.shape[1] - 1), 1).indices


def nearest_rival(
    problem: Problem, rows: Rows, delta: Tensor, *, estimator: Estimator, rivals: int = 9
) -> Rows:
    """The margin over the class whose boundary, as a plane, is nearest."""
    if not hasattr(rows, "rivals"):
        rows.rivals = likeliest_rivals(problem, rows, rivals)
    count, each = rows.rivals.shape[1], torch.arange(len(delta), device=delta.device)
    pairs = rows[each.repeat_interleave(count)]
    pairs.rival, delta = rows.rivals.flatten(0, 1), delta.repeat_interleave(count, 0)
    planes = estimator(replace(problem, loss=rival_margin), pairs, delta)
    pairs.low, pairs.high = pairs.low - delta, pairs.high - delta
    pairs.radius = per_row(problem.distance.size(delta, pairs).clamp(min=1e-3))
    direction = problem.distance.steepest(planes.gradient, torch.zeros_like(delta), pairs)
    slope = -total(planes.gradient * direction).flatten()
    away = (planes.loss / slope.abs()).nan_to_num(math.inf)
    return planes[each * count + away.view(-1, count).argmin(1)]


def leading_rival(problem: Problem, rows: Rows, delta: Tensor, *, estimator: Estimator) -> Rows:
    """The margin over the class that is now the best of the others."""
    return estimator(replace(problem, loss=margin), rows, delta)


def deepfool(
    problem: Problem,
    rows: Rows,
    *,
    estimator: Estimator,
    steps: int = 50,
    beyond: float = 0.02,
) -> Iterator[None]:
    """Step a little past the nearest plane, until the goal is met."""
    rows.delta = torch.zeros_like(rows.low)
    for _ in problem.model.schedule(steps):
        plane = problem.evaluate(rows, rows.delta, estimator)
        rows.done = rows.done | (plane.met > 0)
        # Never less than what rounding would swallow, or a point on the boundary would stay there.
        least = 1e-4 * total(plane.gradient * rows.delta).flatten().abs()
        excess = (1 + beyond) * plane.loss.abs().maximum(least)
        step = step_to_plane(problem, rows, rows.delta, plane.gradient, excess)
        rows.delta = problem.distance.project(rows.delta + step, rows)
        yield
    problem.evaluate(rows, rows.delta)


def adaptive_boundary(
    problem: Problem,
    rows: Rows,
    *,
    estimator: Estimator,
    steps: int = 100,
    beyond: float = 0.05,
    pull: float = 0.1,
    retreat: float = 0.1,
) -> Iterator[None]:
    """FAB: step past the plane, biased to its point nearest the clean image; retreat on success."""
    size = problem.distance.size
    rows.delta = torch.zeros_like(rows.low)
    for progress in problem.model.schedule(steps):
        plane = problem.evaluate(rows, rows.delta, estimator)
        at_clean = plane.loss - total(plane.gradient * rows.delta).flatten()
        near = step_to_plane(problem, rows, rows.delta, plane.gradient, plane.loss)
        direct = step_to_plane(problem, rows, 0 * rows.delta, plane.gradient, at_clean)
        bias = (size(near, rows) / (size(near, rows) + size(direct, rows))).nan_to_num(0)
        # Both the overshoot and the retreat fade, so that late steps settle on the boundary.
        fade = 1.01 - progress
        stretch = 1 + beyond * fade
        moved = (rows.delta + stretch * near).lerp(stretch * direct, per_row(bias.clamp(max=pull)))
        trial = problem.evaluate(rows, problem.distance.project(moved, rows))
        rows.delta = choose(trial.met > 0, (1 - retreat * fade) * trial.delta, trial.delta)
        yield
