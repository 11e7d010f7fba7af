"""Rounds of runs that are paid from one pool of passes."""

import math
from typing import Any

import torch
from torch import Tensor

from advgen.templates.blocks.model import BudgetSpent, Model, whole_limit
from advgen.templates.blocks.optimizers.multistart.runs import run_all
from advgen.templates.blocks.problem import Loss, Optimizer
from advgen.templates.blocks.rows import UNSET, Outcome, Rows, Table, choose, record


class PooledModel(Model):
    """A model whose limit is on the passes of all images together, so that hard ones get more."""

    def __init__(
        self, network: Any, x: Any, *, reader: Any, batch_size: int = 0, passes: float = math.inf
    ) -> None:
        super().__init__(network, x, reader=reader, batch_size=batch_size)
        self.pool = whole_limit("passes", passes) * len(x)

    @property
    def spent(self) -> int:
        return int(self.passes.sum())

    def __call__(self, images: Tensor, index: Tensor) -> Tensor:
        cost = len(images) * (1 + images.requires_grad)
        if math.isfinite(self.pool) and self.spent + cost > self.pool:
            raise BudgetSpent
        return super().__call__(images, index)


@record
class Nearness(Table):
    """How near each image is to breaking."""

    margin: Tensor  # the lowest found so far
    nearest: Tensor  # the point that has it
    tries: Tensor = UNSET  # recent runs that gained nothing
    rivals: Tensor = UNSET  # (N, rivals), as are the rest
    gaps: Tensor = UNSET  # the clean margin over each rival
    pairs: Tensor = UNSET  # the lowest margin over each rival
    duels: Tensor = UNSET  # the runs that were made against each rival
    last_break: int = 0  # the passes that had been spent by then


class RunKind:
    def __init__(
        self, loss: Loss, optimizer: Optimizer, steps: int, has_random_start: bool
    ) -> None:
        self.loss, self.optimizer, self.cost = loss, optimizer, 2 * steps + 1
        self.has_random_start = has_random_start
        self.worth = 1.0  # what its runs have lately gained for a pass


def run_round(
    problem: Any, rows: Rows, state: Nearness, kind: RunKind, owners: Tensor, rival: Any = None
) -> Tensor:
    """Make a run for each of `owners`, as far as the pool allows, and return their margins."""
    model = problem.model
    margins = state.margin.new_full(owners.shape, math.inf)
    count = int(min(len(owners), (model.pool - model.spent) / kind.cost))
    # No more runs at once than there are images, so that memory does not grow.
    at_once = max(len(model.passes), model.batch_size)
    for part in torch.arange(count, device=owners.device).split(at_once) if count else ():
        runs, owner = rows[owners[part]], owners[part]
        runs.delta = state.nearest[owner]
        if rival is not None:
            runs.rival = rival[part].view(-1, 1, 1)
        found = run_all(problem, runs, kind.loss, kind.optimizer)
        margins[part] = found.loss
        # Of an image's runs, the first that has its lowest margin.
        lowest = state.margin.scatter_reduce(0, owner, found.loss, "amin")
        place = (part - part[0]).where(found.loss == lowest[owner], len(part) - 1)
        winner = torch.full_like(rows.slot, len(part) - 1).scatter_reduce(0, owner, place, "amin")
        better = lowest < state.margin
        state.nearest, state.margin = choose(better, found.delta[winner], state.nearest), lowest
        if (better & (lowest == -math.inf)).any():
            state.last_break = model.spent
    problem.keeper(
        problem, rows, Outcome(delta=state.nearest, met=(state.margin == -math.inf).float())
    )
    return margins


def run_duels(problem: Any, rows: Rows, state: Nearness, kind: RunKind, owners: Tensor) -> Tensor:
    """Each run against a rival that came near, and has had few runs so far."""
    handicap = (1 + state.duels[owners]) * (0.3 * torch.randn_like(state.pairs[owners])).exp()
    places = (state.pairs[owners] * handicap).argmin(1)
    margins = run_round(problem, rows, state, kind, owners, state.rivals[owners, places])
    pairs = owners * state.pairs.shape[1] + places
    state.pairs.view(-1).scatter_reduce_(0, pairs, margins, "amin")
    state.duels.view(-1).index_add_(0, pairs, torch.ones_like(margins))
    return margins
