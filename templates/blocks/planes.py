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
        if not (further.abs() > 1e-4 * box.radius).any():
            break
        last, gained = box.radius, gain
        box.radius = (last + further.nan_to_num(0, 0, 0)).clamp(min=1e-12)
    return step


def scores_of(problem: Problem, rows: Rows, images: Tensor) -> Tensor:
    shown = Rows(x=images, index=rows.index)
    return problem.model.in_chunks(lambda r: Rows(of=problem.model(r.x, r.index)), shown).of


def likeliest_rivals(problem: Problem, rows: Rows, count: int) -> Tensor:
    """The other classes that score highest on the clean images, as (N, count, 1, 1)."""
    others = own_and_rivals(scores_of(problem, rows, rows.x), rows)[1]
    return others.topk(min(count, others.shape[1] - 1), 1).indices


def places_to_survey(problem: Problem, rows: Rows, delta: Tensor) -> Tensor:
    """The rival that is nearest by its margin now and its slope when last seen, and one in turn."""
    own, others = own_and_rivals(
        scores_of(problem, rows, problem.space.render(rows.x, delta)), rows
    )
    away = (own[:, None] - others.gather(1, rows.rivals)).flatten(1).abs() / rows.steepness
    nearest = away.nan_to_num(math.inf).argmin(1, keepdim=True)
    rows.surveyed = (rows.surveyed + 1) % away.shape[1]
    return torch.cat([nearest, (rows.surveyed + (rows.surveyed == nearest)) % away.shape[1]], 1)


def nearest_rival(
    problem: Problem, rows: Rows, delta: Tensor, *, estimator: Estimator, rivals: int = 9
) -> Rows:
    """The margin over the class whose boundary, as a plane, is nearest."""
    is_first = not hasattr(rows, "steepness")
    if is_first:
        rows.rivals = likeliest_rivals(problem, rows, rivals)
        rows.steepness = torch.ones_like(rows.rivals, dtype=delta.dtype).flatten(1)
        rows.surveyed = torch.zeros_like(rows.slot)[:, None]
    places = torch.ones_like(rows.steepness, dtype=torch.long).cumsum(1) - 1
    if not is_first and places.shape[1] > 2:
        places = places_to_survey(problem, rows, delta)
    count, each = places.shape[1], torch.arange(len(delta), device=delta.device)
    pairs, delta = rows[each.repeat_interleave(count)], delta.repeat_interleave(count, 0)
    pairs.rival = rows.rivals.flatten(1).gather(1, places).view(-1, 1, 1)
    planes = estimator(replace(problem, loss=rival_margin), pairs, delta)
    pairs.low, pairs.high = pairs.low - delta, pairs.high - delta
    pairs.radius = torch.full_like(pairs.radius, 1e-3)
    direction = problem.distance.steepest(planes.gradient, torch.zeros_like(delta), pairs)
    slope = total(planes.gradient * direction).abs().view(-1, count)
    rows.steepness = rows.steepness.scatter(1, places, slope)
    away = (planes.loss.abs().view(-1, count) / slope).nan_to_num(math.inf)
    return planes[each * count + away.argmin(1)]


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
    """Step a little past the nearest plane until the goal is met, then back along the ray."""
    rows.delta = torch.zeros_like(rows.low)
    for _ in problem.model.schedule(steps):
        plane = problem.evaluate(rows, rows.delta, estimator)
        # Never less than what rounding would swallow, or a point on the boundary would stay there.
        least = 1e-4 * total(plane.gradient * rows.delta).flatten().abs()
        excess = (1 + beyond) * plane.loss.abs().maximum(least)
        step = step_to_plane(problem, rows, rows.delta, plane.gradient, excess)
        rows.delta = problem.distance.project(rows.delta + step, rows)
        crossed = problem.evaluate(rows, rows.delta).met > 0
        if (which := (crossed & ~rows.done).nonzero()[:, 0]).numel():
            finished = rows[which]
            back_along_ray(problem, finished)
            for name in "best", "met", "smallest":
                setattr(
                    rows, name, getattr(rows, name).index_copy(0, which, getattr(finished, name))
                )
        rows.done = rows.done | crossed
        yield


def back_along_ray(problem: Problem, rows: Rows) -> None:
    """Bisect between `rows.delta`, which meets the goal, and the clean image; nearby at first."""
    short, enough = torch.zeros_like(rows.radius), torch.ones_like(rows.radius)
    for _ in range(6):
        scale = ((short + enough) / 2).maximum(enough - 0.03 - 2 * (1 - enough))
        met = problem.evaluate(rows, scale * rows.delta).met > 0
        short, enough = choose(met, short, scale), choose(met, scale, enough)


def adaptive_boundary(
    problem: Problem,
    rows: Rows,
    *,
    estimator: Estimator,
    steps: int = 350,
    beyond: float = 0.05,
    pull: float = 0.1,
    retreat: float = 0.1,
    runs: int = 2,
) -> Iterator[None]:
    """FAB: step past the plane, biased to its point nearest the clean image; retreat on success."""
    size, begun = problem.distance.size, 0
    rows.delta = torch.zeros_like(rows.low)
    for overall in problem.model.schedule(steps):
        run, progress = divmod(overall * runs, 1)
        if run > begun:  # from noise of half the best size
            noise, half = torch.randn_like(rows.low), rows.smallest.nan_to_num(posinf=0) / 2
            rows.delta = problem.distance.project(noise * per_row(half / size(noise, rows)), rows)
            begun += 1
        plane = problem.evaluate(rows, rows.delta, estimator)
        gained = total(plane.gradient * rows.delta).flatten()
        # The aim is just past the plane, or the steps would settle on it and never retreat.
        excess = plane.loss + 1e-3 * gained.abs()
        at_clean = excess - gained
        near = step_to_plane(problem, rows, rows.delta, plane.gradient, excess)
        direct = step_to_plane(problem, rows, 0 * rows.delta, plane.gradient, at_clean)
        bias = (size(near, rows) / (size(near, rows) + size(direct, rows))).nan_to_num(0)
        stretch = 1 + beyond
        moved = (rows.delta + stretch * near).lerp(stretch * direct, per_row(bias.clamp(max=pull)))
        trial = problem.evaluate(rows, problem.distance.project(moved, rows))
        fade = min(1, 3 * (1.01 - progress))  # so that a run's last steps settle on the boundary
        rows.delta = choose(trial.met > 0, (1 - retreat * fade) * trial.delta, trial.delta)
        yield
