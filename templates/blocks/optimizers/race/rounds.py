"""The rounds of a race: lanes that are paid from one pool, and credited with what they break."""

import math
from dataclasses import field
from typing import Any

import torch
from torch import Tensor

from advgen.templates.blocks.model import BudgetSpent, Model, whole_limit
from advgen.templates.blocks.optimizers.race.lanes import run_lanes
from advgen.templates.blocks.problem import Loss, Optimizer, Problem, Result
from advgen.templates.blocks.rows import UNSET, Outcome, Rows, Table, choose, record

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


@record
class RaceResult(Result):
    lane: Tensor  # which of LANES broke the image, or -1
    after: Tensor  # the passes that all images had cost by then, or -1


@record
class Credit:
    lane: Tensor = UNSET
    after: Tensor = UNSET


@record
class RacedProblem(Problem):
    """Its result also says which kind of lane broke an image, and when."""

    credit: Credit = field(default_factory=Credit)

    def solve(self, optimizer: Optimizer) -> RaceResult:
        self.credit.lane, self.credit.after = self.model.passes - 1, self.model.passes - 1
        result = super().solve(optimizer)
        lane, after = self.credit.lane.to(self.x.device), self.credit.after.to(self.x.device)
        return RaceResult(**vars(result), lane=lane, after=after)


@record
class Standings(Table):
    """How near each image is to breaking."""

    margin: Tensor  # the lowest found so far
    nearest: Tensor  # the point that has it
    clean_margin: Tensor = UNSET
    tries: Tensor = UNSET  # recent lanes that gained nothing
    rivals: Tensor = UNSET  # (N, rivals), as are the rest
    gaps: Tensor = UNSET  # the clean margin over each rival
    pairs: Tensor = UNSET  # the lowest margin over each rival
    duels: Tensor = UNSET  # the lanes that were run against each rival


class LaneKind:
    """One kind of lane."""

    def __init__(self, name: str, loss: Loss, optimizer: Optimizer, cost: int) -> None:
        self.name, self.loss, self.optimizer = name, loss, optimizer
        self.cost = cost  # passes for one lane
        self.worth = 1.0  # what its lanes have lately gained for a pass


def run_round(
    problem: Any, rows: Rows, state: Standings, kind: LaneKind, owners: Tensor, rival: Any = None
) -> Tensor:
    """Run a lane for each of `owners`, as far as the pool allows, and return their margins."""
    model = problem.model
    margins = state.margin.new_full(owners.shape, math.inf)
    count = int(min(len(owners), (model.pool - model.spent) / kind.cost))
    # No more lanes at once than there were images, so that memory does not grow.
    at_once = max(len(model.passes), model.batch_size)
    for part in torch.arange(count, device=owners.device).split(at_once) if count else ():
        lanes, owner = rows[owners[part]], owners[part]
        lanes.delta = state.nearest[owner]
        if rival is not None:
            lanes.rival = rival[part].view(-1, 1, 1)
        found = run_lanes(problem, lanes, kind.loss, kind.optimizer)
        margins[part] = found.loss
        # Of an image's lanes, the first that has its lowest margin.
        lowest = state.margin.scatter_reduce(0, owner, found.loss, "amin")
        place = (part - part[0]).where(found.loss == lowest[owner], len(part) - 1)
        winner = torch.full_like(rows.slot, len(part) - 1).scatter_reduce(0, owner, place, "amin")
        better = lowest < state.margin
        state.nearest, state.margin = choose(better, found.delta[winner], state.nearest), lowest
        broken = rows.index[better & (lowest == -math.inf)]
        problem.credit.lane[broken], problem.credit.after[broken] = (
            LANES.index(kind.name),
            model.spent,
        )
    problem.keeper(
        problem, rows, Outcome(delta=state.nearest, met=(state.margin == -math.inf).float())
    )
    return margins


def run_duels(problem: Any, rows: Rows, state: Standings, kind: LaneKind, owners: Tensor) -> Tensor:
    """Each lane against a rival that came near, and has had few lanes so far."""
    handicap = (1 + state.duels[owners]) * (0.3 * torch.randn_like(state.pairs[owners])).exp()
    places = (state.pairs[owners] * handicap).argmin(1)
    margins = run_round(problem, rows, state, kind, owners, state.rivals[owners, places])
    pairs = owners * state.pairs.shape[1] + places
    state.pairs.view(-1).scatter_reduce_(0, pairs, margins, "amin")
    state.duels.view(-1).index_add_(0, pairs, torch.ones_like(margins))
    return margins
