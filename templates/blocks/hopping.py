"""The smallest perturbation by many short descents along the boundary, and one long one."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from advgen.templates.blocks.distances import total, unit
from advgen.templates.blocks.losses import rival_margin
from advgen.templates.blocks.minimum_norm import cosine_fade, plane_distance, widest_radius
from advgen.templates.blocks.planes import likeliest_rivals, per_row, step_to_plane
from advgen.templates.blocks.problem import Estimator, Problem
from advgen.templates.blocks.rows import Rows, choose


@dataclass
class Descents:
    """Descents along the boundary that take turns on one schedule."""

    clock: Iterator[float]
    estimator: Estimator
    step: float
    decay: float
    now: float = 0.0

    def until(self, end: float) -> Iterator[float]:
        """Progress from 0 to 1 while the schedule runs on to `end`."""
        start = self.now
        while self.now < end:
            yield (self.now - start) / (end - start)
            self.now = next(self.clock, 1.0)

    def follow(self, problem: Problem, rows: Rows, end: float, last: bool) -> Iterator[None]:
        """Descend from `rows.delta`, resizing the ball by how far the boundary seems to be.

        `rows.promise` becomes the size at which this descent expects to meet the goal. The `last`
        descent only tries points that would be an improvement.
        """
        rows.mean, rows.promise = torch.zeros_like(rows.low), torch.full_like(rows.met, math.inf)
        rows.crossed = torch.zeros_like(rows.done)
        for progress in self.until(end):
            outcome = problem.evaluate(rows, rows.delta, self.estimator)
            fade = cosine_fade(progress, 0.003 if last else 0.05) * (0.5 if last else 1)
            # The first point is the clean image, or noise far outside the ball.
            if progress or last:
                resize_ball(problem, rows, outcome, fade)
            if not progress:
                guess = plane_distance(problem, rows, outcome).minimum(rows.widest / 4)
                rows.radius = rows.radius.where(rows.radius > 0, guess.clamp(min=1e-6))
            if last:
                limit = ((1 - 2e-5) * rows.smallest).clamp(max=problem.eps)
                rows.radius = rows.radius.minimum(per_row(limit))
            rows.mean.lerp_(unit(outcome.gradient), 1 - self.decay)
            direction = rows.radius * problem.distance.steepest(rows.mean, rows.delta, rows)
            rows.delta = problem.distance.project(rows.delta + self.step * fade * direction, rows)
            yield

    def hop(self, problem: Problem, rows: Rows, end: float) -> Iterator[None]:
        """From the best point under heavy noise, which wakes units whose gradient was zero."""
        strength = 0.1 + 0.4 * torch.rand_like(rows.radius)
        noise = strength * (rows.high - rows.low) * torch.randn_like(rows.low)
        rows.delta = (rows.lead + noise).clamp_(rows.low, rows.high)
        rows.radius = per_row(rows.lead_promise) * (1 + 3 * torch.rand_like(rows.radius))
        rows.radius = rows.radius.minimum(rows.widest)
        yield from self.follow(problem, rows, end, last=False)

    def from_clean(self, problem: Problem, rows: Rows, end: float) -> Iterator[None]:
        rows.delta, rows.radius = torch.zeros_like(rows.low), torch.zeros_like(rows.radius)
        yield from self.follow(problem, rows, end, last=False)

    def finish(self, problem: Problem, rows: Rows) -> Iterator[None]:
        rows.delta = choose(rows.met > 0, rows.best, rows.lead)
        rows.radius = per_row(problem.distance.size(rows.delta, rows))
        yield from self.follow(problem, rows, 1.0, last=True)
        # If the boundary is flat here, the nearest point of its plane is the exact answer.
        excess, clean = -1.0001 * total(rows.mean * rows.best).flatten(), torch.zeros_like(rows.low)
        nearest = step_to_plane(problem, rows, clean, rows.mean, excess)
        problem.evaluate(rows, choose(rows.met > 0, nearest, rows.delta))


def resize_ball(problem: Problem, rows: Rows, outcome: Rows, fade: float) -> None:
    """A Newton step on the radius, within limits; and a note of the most promising point."""
    met, size = outcome.met > 0, problem.distance.size(outcome.delta, rows)
    slope = -total(outcome.gradient * outcome.delta).flatten()
    gap = (outcome.loss / slope.clamp(min=1e-30)).nan_to_num(1).clamp(-0.5, 1e3)
    # The further a plane is followed, the less it is believed.
    promise = (size * (1 + gap + gap.abs() / 2)).where(size > 0, math.inf)
    promise = promise.where(met, promise.maximum(size))
    rows.promise, rows.crossed = rows.promise.minimum(promise), rows.crossed | met
    rows.lead = choose(promise < rows.lead_promise, outcome.delta, rows.lead)
    rows.lead_promise = rows.lead_promise.minimum(promise)
    change = gap.abs().clamp(0.02 * fade, 0.4 * fade)
    growth = torch.where(rows.crossed, change / 2, gap.abs().clamp(0.02 * fade, 1))
    radius = torch.where(met, size * (1 - change), rows.radius.flatten() * (1 + growth))
    radius = radius.clamp(min=problem.eps if math.isfinite(problem.eps) else 0)
    rows.radius = per_row(radius).minimum(rows.widest)


def begin_descents(problem: Problem, rows: Rows, steps: int, passes: float) -> Iterator[float]:
    """The schedule: all of the passes if there is a limit, else `steps`."""
    rows.lead, rows.lead_promise = torch.zeros_like(rows.low), torch.full_like(rows.met, math.inf)
    rows.smallest = getattr(rows, "smallest", rows.lead_promise)
    rows.widest = widest_radius(problem, rows)
    clock = problem.model.schedule(steps if passes >= 2**53 else int(passes))
    next(clock, None)
    return clock


def affordable(descents: int, each: int, steps: int, passes: float) -> int:
    """No more than one descent for `each` steps: shorter ones would not reach the boundary."""
    return max(1, min(descents, int(steps if passes >= 2**53 else passes / 2) // each))


def boundary_hopping(
    problem: Problem,
    rows: Rows,
    *,
    estimator: Estimator,
    steps: int = 500,
    passes: float = math.inf,
    step: float = 1.0,
    decay: float = 0.6,
    hops: int = 8,
) -> Iterator[None]:
    """Descend from the clean image, hop to other parts of the boundary, then refine the best."""
    descents = Descents(begin_descents(problem, rows, steps, passes), estimator, step, decay)
    hops = affordable(hops, 25, steps, passes)
    yield from descents.from_clean(problem, rows, 0.2)
    for hop in range(1, hops + 1):
        yield from descents.hop(problem, rows, 0.2 + 0.45 * hop / hops)
    yield from descents.finish(problem, rows)


def rival_hopping(
    problem: Problem,
    rows: Rows,
    *,
    estimator: Estimator,
    steps: int = 500,
    passes: float = math.inf,
    step: float = 1.0,
    decay: float = 0.6,
    hops: int = 12,
    rivals: int = 9,
) -> Iterator[None]:
    """A short descent towards each rival class, hops towards the promising ones, a refinement."""
    hops = affordable(hops, 25, steps, passes)
    rows.rivals = likeliest_rivals(problem, rows, affordable(rivals, 15, steps, passes))
    descents = Descents(begin_descents(problem, rows, steps, passes), estimator, step, decay)
    duel, count = replace(problem, loss=rival_margin), rows.rivals.shape[1]
    rows.promises = torch.zeros_like(rows.rivals, dtype=torch.float32).flatten(1)
    for place in range(count):
        rows.rival = rows.rivals[:, place]
        yield from descents.from_clean(duel, rows, 0.2 * (place + 1) / count)
        rows.promises[:, place] = rows.promise
    for hop in range(1, hops + 1):
        handicap = (0.25 * torch.randn_like(rows.promises)).exp()
        rows.place = (rows.promises * handicap).argmin(1, keepdim=True)
        rows.rival = rows.rivals.flatten(1).gather(1, rows.place)[:, None]
        yield from descents.hop(duel, rows, 0.2 + 0.62 * hop / hops)
        rows.promises.scatter_reduce_(1, rows.place, rows.promise[:, None], "amin")
    yield from descents.finish(problem, rows)
