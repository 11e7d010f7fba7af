"""The lanes of a race: short searches, many at once, several of which may share an image.

A lane is a row of its own. Its `delta` starts as the nearest point that the race has for the image.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from advgen.templates.blocks.gradients.averaging import Momentum
from advgen.templates.blocks.losses import log_odds, margin, rival_margin
from advgen.templates.blocks.optimizers.combinators import until_spent
from advgen.templates.blocks.optimizers.gradient.descent import descend
from advgen.templates.blocks.optimizers.score.random_search import Proposal
from advgen.templates.blocks.problem import Estimator, Loss, Optimizer, Problem, Start
from advgen.templates.blocks.rows import Column, Outcome, Rows, choose

INWARD_STEPS = 14


def guided_margin(scores: Tensor, rows: Rows) -> Tensor:
    """The margin's value with the gradient of the log-odds, which heeds all rivals at once."""
    smooth = log_odds(scores, rows)
    return margin(scores.detach(), rows) + (smooth - smooth.detach())


def duel_margin(scores: Tensor, rows: Rows) -> Tensor:
    """To leave a label it is enough to lose to one rival; to reach one, all must be beaten."""
    return rival_margin(scores, rows).where(rows.sign > 0, margin(scores, rows))


def run_lanes(problem: Problem, lanes: Rows, loss: Loss, optimizer: Optimizer) -> Outcome:
    """For each lane, the `delta` of its lowest loss, and that `loss`, or -inf at a success."""
    lowest = lanes.low.new_full((len(lanes.low),), math.inf)

    def keep_nearest(problem: Problem, lanes: Rows, outcome: Outcome) -> None:
        lanes.done = lanes.done | (outcome.met > 0)
        better = (outcome.met > 0) | ((outcome.loss < lowest[lanes.slot]) & ~lanes.done)
        lowest[lanes.slot] = choose(better, outcome.loss, lowest[lanes.slot])
        lanes.best = choose(better, outcome.delta, lanes.best)
        lanes.met = lanes.met.maximum(outcome.met)

    within_budget = partial(until_spent, optimizer=optimizer)
    found = replace(problem, loss=loss, keeper=keep_nearest).search(lanes, within_budget)
    return replace(found, loss=lowest.masked_fill(found.met > 0, -math.inf))


def from_nearest(problem: Problem, lanes: Rows) -> Tensor:
    return lanes.delta


def coarse_pattern(like: Tensor, most_cells: int) -> Tensor:
    """Gaussian noise that is constant on the cells of a grid, whose fineness is random."""
    cells = round(2 * (most_cells / 2) ** float(torch.rand((), device="cpu")))
    noise = like.new_empty(*like.shape[:2], cells, cells).normal_()
    return functional.interpolate(noise, like.shape[2:]) + 0.01 * torch.randn_like(like)


def from_pattern(problem: Problem, lanes: Rows) -> Tensor:
    """Coarse patterns differ more in their effect than noise does, which averages out."""
    pattern = coarse_pattern(lanes.low, max(lanes.low.shape[2:]))
    direction = problem.distance.steepest(pattern, lanes.best, lanes.ball)
    return problem.distance.project(lanes.radius * direction, lanes.ball)


def from_kick(problem: Problem, lanes: Rows) -> Tensor:
    """The nearest point so far, with about a third of it drawn anew."""
    redrawn = coarse_pattern(lanes.low[:, :1], 7) > 0.4
    return problem.distance.project(
        from_pattern(problem, lanes).where(redrawn, lanes.delta), lanes.ball
    )


def descent_lane(estimator: Estimator, start: Start, steps: int, step: float = 1.0) -> Optimizer:
    steadied = Momentum(estimator=estimator, decay=0.4)
    return partial(descend, start=start, estimator=steadied, steps=steps, step=step, anneal=0.95)


def inward_lane(problem: Problem, lanes: Rows, *, estimator: Estimator) -> Iterator[None]:
    """From heavy noise far outside the ball, through ever smaller balls, into the true one.

    The noise wakes units whose gradient is zero near the image. An L1 or L2 ball has room to wake
    a few of them, but no descent from inside finds out which.
    """
    steadied = Momentum(estimator=estimator, decay=0.5)
    reach = lanes.track(Column(values=10 ** (0.5 + 0.5 * torch.rand_like(lanes.radius))))
    noise = 0.07 ** torch.rand_like(lanes.radius) * torch.randn_like(lanes.low)
    lanes.delta = (noise * (lanes.high - lanes.low)).clamp_(lanes.low, lanes.high)
    for step in range(INWARD_STEPS):
        shrinking = max(0, 1 - step / (0.4 * INWARD_STEPS))
        outcome = steadied(problem, lanes, lanes.delta)
        if step > 0.4 * INWARD_STEPS + 1:  # only now is the point that was measured admissible
            problem.keeper(problem, lanes, outcome)
        ball = lanes.ball.resized(lanes.radius * reach.values**shrinking)
        length = ball.radius * (0.2 + 1.8 * math.cos(step / INWARD_STEPS * math.pi / 2) ** 2)
        direction = problem.distance.steepest(outcome.gradient, lanes.delta, ball)
        lanes.delta = problem.distance.project(lanes.delta.addcmul(length, direction), ball)
        yield
    problem.evaluate(lanes, lanes.delta)


class AroundNearest:
    """Another proposal's fine variations, around the nearest point so far."""

    def __init__(self, proposal: Proposal) -> None:
        self.proposal = proposal

    def first(self, problem: Problem, rows: Rows) -> Tensor:
        return rows.delta

    def mutate(self, problem: Problem, rows: Rows, progress: float) -> Tensor:
        return self.proposal.mutate(problem, rows, 0.02 + 0.6 * progress)
