"""The lanes of a race: short searches, many at once, several of which may share an image."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from advgen.templates.blocks.combinators import until_spent
from advgen.templates.blocks.descent import descend
from advgen.templates.blocks.estimators import momentum
from advgen.templates.blocks.losses import log_odds, margin, rival_margin
from advgen.templates.blocks.problem import Estimator, Loss, Optimizer, Problem
from advgen.templates.blocks.rows import Rows, choose

INWARD_STEPS = 14


def guided_margin(scores: Tensor, rows: Rows) -> Tensor:
    """The margin's value with the gradient of the log-odds, which heeds all rivals at once."""
    smooth = log_odds(scores, rows)
    return margin(scores.detach(), rows) + (smooth - smooth.detach())


def duel_margin(scores: Tensor, rows: Rows) -> Tensor:
    """To leave a label it is enough to lose to one rival; to reach one, all must be beaten."""
    return rival_margin(scores, rows).where(rows.sign > 0, margin(scores, rows))


def run_lanes(problem: Problem, lanes: Rows, loss: Loss, optimizer: Optimizer) -> Rows:
    """For each lane, the `delta` of its lowest loss, that `lead`, and its `success`."""
    lead = torch.full_like(lanes.lead, math.inf)

    def keep_nearest(problem: Problem, lanes: Rows, outcome: Rows) -> None:
        lanes.done = lanes.done | (outcome.met > 0)
        better = (outcome.met > 0) | ((outcome.loss < lead[lanes.slot]) & ~lanes.done)
        lead[lanes.slot] = choose(better, outcome.loss, lead[lanes.slot])
        lanes.best = choose(better, outcome.delta, lanes.best)
        lanes.met = lanes.met.maximum(outcome.met)

    within_budget = partial(until_spent, optimizer=optimizer)
    found = replace(problem, loss=loss, keeper=keep_nearest).search(lanes, within_budget)
    return Rows(**vars(found), lead=lead.masked_fill(found.success, -math.inf))


def from_nearest(problem: Problem, lanes: Rows) -> Tensor:
    return lanes.nearest


def coarse_pattern(like: Tensor, most_cells: int) -> Tensor:
    """Gaussian noise that is constant on the cells of a grid, whose fineness is random."""
    cells = round(2 * (most_cells / 2) ** float(torch.rand((), device="cpu")))
    noise = like.new_empty(*like.shape[:2], cells, cells).normal_()
    return functional.interpolate(noise, like.shape[2:]) + 0.01 * torch.randn_like(like)


def from_pattern(problem: Problem, lanes: Rows) -> Tensor:
    """Coarse patterns differ more in their effect than noise does, which averages out."""
    pattern = coarse_pattern(lanes.low, max(lanes.low.shape[2:]))
    direction = problem.distance.steepest(pattern, lanes.best, lanes)
    return problem.distance.project(lanes.radius * direction, lanes)


def from_kick(problem: Problem, lanes: Rows) -> Tensor:
    """The nearest point so far, with about a third of it drawn anew."""
    redrawn = coarse_pattern(lanes.low[:, :1], 7) > 0.4
    return problem.distance.project(
        from_pattern(problem, lanes).where(redrawn, lanes.nearest), lanes
    )


def descent_lane(estimator: Estimator, start: Any, steps: int, step: float = 1.0) -> Optimizer:
    steadied = partial(momentum, estimator=estimator, decay=0.4)
    return partial(descend, start=start, estimator=steadied, steps=steps, step=step, anneal=0.95)


def inward_lane(problem: Problem, lanes: Rows, *, estimator: Estimator) -> Iterator[None]:
    """From heavy noise far outside the ball, through ever smaller balls, into the true one.

    The noise wakes units whose gradient is zero near the image. An L1 or L2 ball has room to wake
    a few of them, but no descent from inside finds out which.
    """
    lanes.true_radius = lanes.radius
    lanes.reach = 10 ** (0.5 + 0.5 * torch.rand_like(lanes.radius))
    noise = 0.07 ** torch.rand_like(lanes.radius) * torch.randn_like(lanes.low)
    lanes.delta = (noise * (lanes.high - lanes.low)).clamp_(lanes.low, lanes.high)
    for step in range(INWARD_STEPS):
        shrinking = max(0, 1 - step / (0.4 * INWARD_STEPS))
        outcome = momentum(problem, lanes, lanes.delta, estimator=estimator, decay=0.5)
        if step > 0.4 * INWARD_STEPS + 1:  # only now is the point that was measured admissible
            problem.keeper(problem, lanes, outcome)
        lanes.radius = lanes.true_radius * lanes.reach**shrinking
        length = lanes.radius * (0.2 + 1.8 * math.cos(step / INWARD_STEPS * math.pi / 2) ** 2)
        direction = problem.distance.steepest(outcome.gradient, lanes.delta, lanes)
        lanes.delta = problem.distance.project(lanes.delta.addcmul(length, direction), lanes)
        yield
    problem.evaluate(lanes, lanes.delta)


@dataclass
class AroundNearest:
    """Another proposal's fine variations, around the nearest point so far."""

    proposal: Any

    def first(self, problem: Problem, rows: Rows) -> Tensor:
        return rows.nearest

    def mutate(self, problem: Problem, rows: Rows, progress: float) -> Tensor:
        return self.proposal.mutate(problem, rows, 0.02 + 0.6 * progress)
