"""The heats of a race: lanes that are paid from one pool, and credited with what they break.

An image's `lead` is the lowest margin found for it so far, and `nearest` the point that has it.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from advgen.templates.blocks.lanes import (
    run_lanes,
)
from advgen.templates.blocks.model import BudgetSpent, Model, whole_limit
from advgen.templates.blocks.problem import Loss, Optimizer, Problem
from advgen.templates.blocks.rows import Rows, choose

LANES = ("opening", "rival", "restart", "kick", "polish", "inward", "random search")


class PooledModel(Model):
    """A model whose limit is on the passes of all images together, so that hard ones get more."""

    def __init__(
        self, network: Any, x: Any, *, reader: Any, batch_size: int = 0, passes: float = math.inf
    ) -> None:
        super().__init__(network, x, reader=reader, batch_size=batch_size)
        self.pool, self.spent = whole_limit("passes", passes) * len(x), 0

    def __call__(self, images: Tensor, index: Tensor) -> Tensor:
        cost = len(images) * (1 + images.requires_grad)
        if self.spent + cost > self.pool:
            raise BudgetSpent
        scores = super().__call__(images, index)
        self.spent += cost
        return scores


@dataclass(kw_only=True)
class RacedProblem(Problem):
    """Its result also says which `lane` of LANES broke an image, and `after` how many passes."""

    credit: Any = field(default_factory=Rows)

    def solve(self, optimizer: Optimizer) -> Rows:
        self.credit.lane, self.credit.after = self.model.passes - 1, self.model.passes - 1
        result = super().solve(optimizer)
        result.lane, result.after = (each.to(self.x.device) for each in vars(self.credit).values())
        return result


@dataclass
class Heat:
    """One kind of lane."""

    name: str
    loss: Loss
    optimizer: Optimizer
    cost: int  # passes for one lane
    worth: float = 1.0  # what its lanes have lately gained for a pass


def run_heat(problem: Any, rows: Rows, heat: Heat, owners: Tensor, rival: Any = None) -> Tensor:
    """Run a lane for each of `owners`, as far as the pool allows, and return their leads."""
    model = problem.model
    leads = rows.lead.new_full(owners.shape, math.inf)
    count = int(min(len(owners), (model.pool - model.spent) / heat.cost))
    # No more lanes at once than there were images, so that memory does not grow.
    at_once = max(len(model.passes), model.batch_size)
    for part in torch.arange(count, device=owners.device).split(at_once) if count else ():
        lanes, owner = rows[owners[part]], owners[part]
        if rival is not None:
            lanes.rival = rival[part].view(-1, 1, 1)
        found = run_lanes(problem, lanes, heat.loss, heat.optimizer)
        leads[part] = found.lead
        # Of an image's lanes, the first that has its lowest lead.
        lowest = rows.lead.scatter_reduce(0, owner, found.lead, "amin")
        place = (part - part[0]).where(found.lead == lowest[owner], len(part) - 1)
        winner = torch.full_like(rows.slot, len(part) - 1).scatter_reduce(0, owner, place, "amin")
        better = lowest < rows.lead
        rows.nearest, rows.lead = choose(better, found.delta[winner], rows.nearest), lowest
        broken = rows.index[better & (lowest == -math.inf)]
        problem.credit.lane[broken], problem.credit.after[broken] = (
            LANES.index(heat.name),
            model.spent,
        )
    problem.keeper(problem, rows, Rows(delta=rows.nearest, met=(rows.lead == -math.inf).float()))
    return leads


def run_duels(problem: Any, rows: Rows, heat: Heat, owners: Tensor) -> Tensor:
    """Each lane against a rival that came near, and has had few lanes so far."""
    handicap = (1 + rows.duels[owners]) * (0.3 * torch.randn_like(rows.pairs[owners])).exp()
    places = (rows.pairs[owners] * handicap).argmin(1)
    leads = run_heat(problem, rows, heat, owners, rows.rivals[owners, places])
    pairs = owners * rows.pairs.shape[1] + places
    rows.pairs.view(-1).scatter_reduce_(0, pairs, leads, "amin")
    rows.duels.view(-1).index_add_(0, pairs, torch.ones_like(leads))
    return leads
