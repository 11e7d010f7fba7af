"""The smallest perturbation by many short descents along the boundary, and one long one."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from advgen.templates.blocks.constraints.norms import widest_radius
from advgen.templates.blocks.core.tensors import cosine_fade, total, unit
from advgen.templates.blocks.losses import rival_margin
from advgen.templates.blocks.model import UNREACHABLE
from advgen.templates.blocks.optimizers.minimum_norm.hyperplanes import (
    hyperplane_distance,
    likeliest_rivals,
    step_to_hyperplane,
)
from advgen.templates.blocks.problem import Estimator, Problem
from advgen.templates.blocks.rows import UNSET, Ball, Outcome, Rows, Table, choose, per_row, record

STEPS_PER_HOP = 25  # at least: a shorter descent would not reach the boundary
STEPS_PER_RIVAL = 15


@record
class Descents(Table):
    """Descents along the boundary that take turns on one schedule."""

    clock: Iterator[float]
    estimator: Estimator
    step: float
    decay: float
    now: float = 0.0
    ball: Ball
    widest: Tensor
    best: Tensor  # the most promising point of all descents
    best_estimate: Tensor
    estimate: Tensor = UNSET  # the size at which the current descent expects to meet the goal
    mean: Tensor = UNSET  # of its gradients
    crossed: Tensor = UNSET  # whether it has met the goal

    def until(self, end: float) -> Iterator[float]:
        """Progress from 0 to 1 while the schedule runs on to `end`."""
        start = self.now
        while self.now < end:
            yield (self.now - start) / (end - start)
            self.now = next(self.clock, 1.0)

    def follow(self, problem: Problem, rows: Rows, end: float, last: bool) -> Iterator[None]:
        """Descend from `rows.delta`, resizing the ball by how far the boundary seems to be.

        The `last` descent only tries points that would be an improvement.
        """
        self.mean, self.estimate = torch.zeros_like(rows.low), torch.full_like(rows.met, math.inf)
        self.crossed, ball = torch.zeros_like(rows.done), self.ball
        for progress in self.until(end):
            outcome = problem.evaluate(rows, rows.delta, self.estimator)
            fade = cosine_fade(progress, 0.003 if last else 0.05) * (0.5 if last else 1)
            # The first point is the clean image, or noise far outside the ball.
            if progress or last:
                self.resize_ball(problem, outcome, fade)
            if not progress:
                guess = hyperplane_distance(problem, rows, outcome).minimum(self.widest / 4)
                ball.radius = ball.radius.where(ball.radius > 0, guess.clamp(min=1e-6))
            if last:
                limit = ((1 - 2e-5) * rows.smallest).clamp(max=problem.eps)
                ball.radius = ball.radius.minimum(per_row(limit))
            self.mean.lerp_(unit(outcome.gradient), 1 - self.decay)
            direction = ball.radius * problem.distance.steepest(self.mean, rows.delta, ball)
            rows.delta = problem.distance.project(rows.delta + self.step * fade * direction, ball)
            yield

    def resize_ball(self, problem: Problem, outcome: Outcome, fade: float) -> None:
        """A Newton step on the radius, within limits; and a note of the most promising point."""
        met, size = outcome.met > 0, problem.distance.size(outcome.delta, self.ball)
        slope = -total(outcome.gradient * outcome.delta).flatten()
        gap = (outcome.loss / slope.clamp(min=1e-30)).nan_to_num(1).clamp(-0.5, 1e3)
        # The further a linear model is followed, the less it is believed.
        estimate = (size * (1 + gap + gap.abs() / 2)).where(size > 0, math.inf)
        estimate = estimate.where(met, estimate.maximum(size))
        self.estimate, self.crossed = self.estimate.minimum(estimate), self.crossed | met
        self.best = choose(estimate < self.best_estimate, outcome.delta, self.best)
        self.best_estimate = self.best_estimate.minimum(estimate)
        change = gap.abs().clamp(0.02 * fade, 0.4 * fade)
        growth = torch.where(self.crossed, change / 2, gap.abs().clamp(0.02 * fade, 1))
        radius = torch.where(met, size * (1 - change), self.ball.radius.flatten() * (1 + growth))
        radius = radius.clamp(min=problem.eps if math.isfinite(problem.eps) else 0)
        self.ball.radius = per_row(radius).minimum(self.widest)

    def hop(self, problem: Problem, rows: Rows, end: float) -> Iterator[None]:
        """From the best point under heavy noise, which wakes units whose gradient was zero."""
        strength = 0.1 + 0.4 * torch.rand_like(rows.radius)
        noise = strength * (rows.high - rows.low) * torch.randn_like(rows.low)
        rows.delta = (self.best + noise).clamp_(rows.low, rows.high)
        radius = per_row(self.best_estimate) * (1 + 3 * torch.rand_like(rows.radius))
        self.ball.radius = radius.minimum(self.widest)
        yield from self.follow(problem, rows, end, last=False)

    def from_clean(self, problem: Problem, rows: Rows, end: float) -> Iterator[None]:
        rows.delta, self.ball.radius = torch.zeros_like(rows.low), torch.zeros_like(rows.radius)
        yield from self.follow(problem, rows, end, last=False)

    def finish(self, problem: Problem, rows: Rows) -> Iterator[None]:
        rows.delta = choose(rows.met > 0, rows.best, self.best)
        self.ball.radius = per_row(problem.distance.size(rows.delta, rows.ball))
        yield from self.follow(problem, rows, 1.0, last=True)
        # If the boundary is flat here, the nearest point of its hyperplane is the exact answer.
        excess, clean = -1.0001 * total(self.mean * rows.best).flatten(), torch.zeros_like(rows.low)
        nearest = step_to_hyperplane(problem, rows, clean, self.mean, excess)
        problem.evaluate(rows, choose(rows.met > 0, nearest, rows.delta))


def begin_descents(
    problem: Problem, rows: Rows, estimator: Estimator, steps: int, step: float, decay: float
) -> Descents:
    clock = problem.model.schedule(steps)
    next(clock, None)
    descents = Descents(
        clock=clock,
        estimator=estimator,
        step=step,
        decay=decay,
        ball=rows.track(rows.ball.resized(rows.radius)),
        widest=widest_radius(problem, rows),
        best=torch.zeros_like(rows.low),
        best_estimate=torch.full_like(rows.met, math.inf),
    )
    return rows.track(descents)


def scheduled_steps(steps: int, passes: float) -> int:
    """Under a limit, so many that the schedule ends with the passes."""
    return steps if passes >= UNREACHABLE else int(passes)


def affordable(descents: int, each: int, steps: int, passes: float) -> int:
    """No more than one descent for `each` steps."""
    return max(1, min(descents, int(steps if passes >= UNREACHABLE else passes / 2) // each))


@record
class RivalEstimates(Table):
    rivals: Tensor  # (N, count, 1, 1)
    sizes: Tensor  # at which each is expected to win
    place: Tensor = UNSET  # of the rival in the current descent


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
    descents = begin_descents(problem, rows, estimator, scheduled_steps(steps, passes), step, decay)
    hops = affordable(hops, STEPS_PER_HOP, steps, passes)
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
    hops = affordable(hops, STEPS_PER_HOP, steps, passes)
    classes = likeliest_rivals(problem, rows, affordable(rivals, STEPS_PER_RIVAL, steps, passes))
    sizes = torch.zeros_like(classes, dtype=torch.float32).flatten(1)
    state = rows.track(RivalEstimates(rivals=classes, sizes=sizes))
    descents = begin_descents(problem, rows, estimator, scheduled_steps(steps, passes), step, decay)
    pairwise, count = replace(problem, loss=rival_margin), state.rivals.shape[1]
    for place in range(count):
        rows.rival = state.rivals[:, place]
        yield from descents.from_clean(pairwise, rows, 0.2 * (place + 1) / count)
        state.sizes[:, place] = descents.estimate
    for hop in range(1, hops + 1):
        handicap = (0.25 * torch.randn_like(state.sizes)).exp()
        state.place = (state.sizes * handicap).argmin(1, keepdim=True)
        rows.rival = state.rivals.flatten(1).gather(1, state.place)[:, None]
        yield from descents.hop(pairwise, rows, 0.2 + 0.62 * hop / hops)
        state.sizes.scatter_reduce_(1, state.place, descents.estimate[:, None], "amin")
    yield from descents.finish(problem, rows)
