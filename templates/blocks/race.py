"""The race: one budget for all images, spent where a break is likeliest.

An image's `lead` is the lowest margin found for it so far, and `nearest` the point that has it.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from advgen.templates.blocks.descent import clean_start
from advgen.templates.blocks.lanes import (
    AroundNearest,
    descent_lane,
    from_kick,
    from_nearest,
    from_pattern,
    guided_margin,
    run_lanes,
)
from advgen.templates.blocks.losses import margin, rival_margin
from advgen.templates.blocks.model import BudgetSpent, Model
from advgen.templates.blocks.problem import Estimator, Loss, Optimizer, Problem
from advgen.templates.blocks.random_search import Proposal, random_search
from advgen.templates.blocks.rows import Rows, choose
from advgen.templates.blocks.targets import clean_scores

LANES = ("opening", "rival", "restart", "kick", "polish", "random search")


class PooledModel(Model):
    """A model whose limit is on the passes of all images together, so that hard ones get more."""

    def __init__(
        self, network: Any, x: Any, *, reader: Any, batch_size: int = 0, passes: float = math.inf
    ) -> None:
        super().__init__(network, x, reader=reader, batch_size=batch_size)
        self.pool, self.spent = passes * len(x), 0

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


def race_rivals(problem: Any, rows: Rows, estimator: Estimator, rivals: int) -> Iterator[None]:
    """One step towards each likely rival class; then more for the pairs that came nearest."""
    scores = clean_scores(problem, rows)
    rows.clean_lead = margin(scores, rows).flatten()
    rivals = min(rivals, scores.shape[1] - 1)
    others = scores.scatter(1, rows.labels[:, None], -math.inf).flatten(1)
    rows.rivals, rows.pairs = (
        others.topk(rivals).indices,
        rows.lead.new_full((len(others), rivals), math.inf),
    )
    first_step = Heat("rival", rival_margin, descent_lane(estimator, clean_start, 1), 3)
    for rank in range(rivals):
        leaving = (rows.sign.flatten() > 0).nonzero()[:, 0]
        rows.pairs[leaving, rank] = run_heat(
            problem, rows, first_step, leaving, rows.rivals[leaving, rank]
        )
        yield
    leads = rows.pairs.flatten()
    pairs = leads.argsort()[: min(2 * len(rows.lead), int(leads.isfinite().sum()))]
    heat = Heat("rival", rival_margin, descent_lane(estimator, clean_start, 5), 11)
    leads[pairs] = leads[pairs].minimum(
        run_heat(problem, rows, heat, pairs // rivals, rows.rivals.flatten()[pairs])
    )
    rows.rivals = rows.rivals.gather(1, leads.view(-1, rivals).argsort(1))
    yield


def gradients_mislead(problem: Any, rows: Rows, heat: Heat) -> bool:
    """Whether a short random search adds much to what the gradients gained, on typical images."""
    owners = rows.lead.argsort()[len(rows.lead) // 4 :][:4]
    before = rows.lead[owners]
    added = before - run_heat(problem, rows, heat, owners)
    return bool((added > 0.1 * (rows.clean_lead[owners] - before)).float().mean() >= 0.5)


def race(
    problem: Any,
    rows: Rows,
    *,
    estimator: Estimator,
    proposal: Proposal,
    effort: int = 420,
    persistence: float = 8.0,
    rivals: int = 9,
) -> Iterator[None]:
    """Cheap lanes for all images, then ever more lanes for those that are nearest to breaking."""
    model = problem.model
    rows.nearest, rows.lead = torch.zeros_like(rows.low), torch.full_like(rows.met, math.inf)
    steps = int(min(4, (model.pool - model.spent) / len(rows.lead) / 2 - 0.5))
    opening = Heat(
        "opening", guided_margin, descent_lane(estimator, from_nearest, steps), 2 * steps + 1
    )
    run_heat(problem, rows, opening, rows.slot)
    yield
    yield from race_rivals(problem, rows, estimator, rivals)

    blind = Heat(
        "random search",
        margin,
        partial(random_search, proposal=AroundNearest(proposal), steps=40),
        41,
    )
    if gradients_mislead(problem, rows, blind):
        yield
        steps = int(min(5000, (model.pool - model.spent) / len(rows.lead) / 2))
        long_search = partial(random_search, proposal=proposal, steps=steps)
        run_heat(
            problem,
            rows,
            Heat("random search", margin, long_search, steps + 1),
            rows.lead.argsort(),
        )
    yield

    heats = [
        Heat("restart", margin, descent_lane(estimator, from_pattern, 10), 21),
        Heat("polish", margin, descent_lane(estimator, from_nearest, 15, 0.25), 31),
        Heat("kick", margin, descent_lane(estimator, from_kick, 8), 17),
        Heat("restart", rival_margin, descent_lane(estimator, from_pattern, 10), 21),
        Heat("kick", guided_margin, descent_lane(estimator, from_kick, 8), 17),
        blind,
    ]
    budget = model.pool if math.isfinite(model.pool) else None
    rows.tries, spread = torch.zeros_like(rows.lead), math.inf
    for turn in itertools.count():
        worths = torch.tensor([each.worth for each in heats], device="cpu")
        odds = worths + 0.1 * worths.mean() + 1e-12
        heat = heats[turn if turn < len(heats) else int(odds.multinomial(1))]
        # An image's next lanes are ever less likely to break it.
        upcoming = rows.tries[:, None] + torch.arange(1, 9, device=rows.tries.device)
        distance = (rows.lead[:, None].abs() * upcoming).flatten()
        allowance = (budget or effort * max(len(rows.lead), 4)) - model.spent
        count = min(max(len(rows.lead) // 3, 16), int(allowance // heat.cost))
        chosen = distance.argsort()[: max(count, 0)]
        owners = chosen[distance[chosen] < persistence**2 * spread] // 8
        if not len(owners):
            return
        rank = (rows.tries[owners].long() + torch.randint_like(owners, 2)) % min(
            3, rows.rivals.shape[1]
        )
        before = rows.lead
        leads = run_heat(problem, rows, heat, owners, rows.rivals[owners, rank])
        gained = ((before - rows.lead) / before.abs()).nan_to_num(0).clamp(0, 1)
        rows.tries.index_add_(0, owners, torch.ones_like(leads))
        rows.tries *= 1 - gained
        worth = float(gained.square().sum()) / len(owners) / heat.cost
        heat.worth = worth if turn < len(heats) else 0.7 * heat.worth + 0.3 * worth
        if heat is heats[0]:
            # How much restarts differ says how far a lucky one could still go.
            differences = (leads - before[owners]).abs().nan_to_num(0, 0)
            spread = (
                float(differences.mean())
                if not turn
                else 0.5 * spread + 0.5 * float(differences.mean())
            )
        yield
