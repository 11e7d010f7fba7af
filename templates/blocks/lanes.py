"""The lanes of a race: short searches, many at once, several of which may share an image."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from advgen.templates.blocks.combinators import until_spent
from advgen.templates.blocks.descent import descend
from advgen.templates.blocks.estimators import momentum
from advgen.templates.blocks.losses import log_odds, margin
from advgen.templates.blocks.problem import Estimator, Loss, Optimizer, Problem
from advgen.templates.blocks.random_search import Proposal
from advgen.templates.blocks.rows import Rows, choose


def guided_margin(scores: Tensor, rows: Rows) -> Tensor:
    """The margin's value with the gradient of the log-odds, which heeds all rivals at once."""
    smooth = log_odds(scores, rows)
    return margin(scores.detach(), rows) + (smooth - smooth.detach())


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


@dataclass
class AroundNearest:
    """Another proposal's fine variations, around the nearest point so far."""

    proposal: Proposal

    def first(self, problem: Problem, rows: Rows) -> Tensor:
        return rows.nearest

    def mutate(self, problem: Problem, rows: Rows, progress: float) -> Tensor:
        return self.proposal.mutate(problem, rows, 0.02 + 0.6 * progress)
