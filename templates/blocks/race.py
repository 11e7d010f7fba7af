"""The race: one budget for all images, spent where a break is likeliest."""

import itertools
import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from advgen.templates.blocks.descent import clean_start
from advgen.templates.blocks.heats import Heat, run_duels, run_heat
from advgen.templates.blocks.lanes import (
    INWARD_STEPS,
    AroundNearest,
    descent_lane,
    duel_margin,
    from_kick,
    from_nearest,
    from_pattern,
    guided_margin,
    inward_lane,
)
from advgen.templates.blocks.losses import margin
from advgen.templates.blocks.problem import Estimator
from advgen.templates.blocks.random_search import Proposal, random_search
from advgen.templates.blocks.rows import Rows
from advgen.templates.blocks.targets import clean_scores

FEWEST = 8  # fewer survivors get the budget of so many, having no others to draw on


def race_rivals(problem: Any, rows: Rows, estimator: Estimator, rivals: int) -> Iterator[None]:
    """One step towards each likely rival class; then more for the pairs that came nearest.

    Nearness is the margin that is left over the margin that was won: a class that starts far
    behind but gains fast will go on gaining.
    """
    scores = clean_scores(problem, rows)
    rows.clean_lead = margin(scores, rows).flatten()
    rivals = min(rivals, scores.shape[1] - 1)
    others = scores.scatter(1, rows.labels[:, None], -math.inf).flatten(1).topk(rivals)
    rows.rivals = others.indices
    rows.gaps = scores.gather(1, rows.labels[:, None]).flatten(1) - others.values
    rows.pairs, rows.duels = torch.full_like(rows.gaps, math.inf), torch.zeros_like(rows.gaps)
    first_step = Heat("rival", duel_margin, descent_lane(estimator, clean_start, 1), 3)
    for rank in range(rivals):
        leaving = (rows.sign.flatten() > 0).nonzero()[:, 0]
        rival = rows.rivals[leaving, rank]
        rows.pairs[leaving, rank] = run_heat(problem, rows, first_step, leaving, rival)
        yield
    for steps, share in (4, 1.5), (10, 0.3):
        leads = rows.pairs.view(-1)
        count = min(int(share * max(len(rows.lead), FEWEST)), int(leads.isfinite().sum()))
        pairs = (leads / (rows.gaps.flatten() - leads).clamp(min=1e-20)).argsort()[:count]
        lane = descent_lane(estimator, clean_start, steps)
        heat = Heat("rival", duel_margin, lane, 2 * steps + 1)
        found = run_heat(problem, rows, heat, pairs // rivals, rows.rivals.flatten()[pairs])
        leads[pairs] = leads[pairs].minimum(found)
        yield


def gradients_mislead(problem: Any, rows: Rows, heat: Heat) -> bool:
    """Whether a short random search adds much to what the gradients gained, on typical images."""
    owners = rows.lead.argsort()[len(rows.lead) // 4 :][:4]
    before = rows.lead[owners]
    added = before - run_heat(problem, rows, heat, owners)
    return bool((added > 0.1 * (rows.clean_lead[owners] - before)).float().mean() >= 0.5)


def opening(problem: Any, rows: Rows, estimator: Estimator) -> None:
    rows.nearest, rows.lead = torch.zeros_like(rows.low), torch.full_like(rows.met, math.inf)
    steps = int(min(4, (problem.model.pool - problem.model.spent) / len(rows.lead) / 2 - 0.5))
    lane = descent_lane(estimator, from_nearest, steps)
    run_heat(problem, rows, Heat("opening", guided_margin, lane, 2 * steps + 1), rows.slot)


def search_heat(proposal: Any, steps: int) -> Heat:
    lane = partial(random_search, proposal=proposal, steps=steps)
    return Heat("random search", margin, lane, steps + 1)


def size_of_ones(problem: Any, rows: Rows) -> float:
    """Of a change of one in every value: 1 under Linf, and the number of values under L1."""
    return float(problem.distance.size(torch.ones_like(rows.low[:1]), rows[:1]))


def final_heats(problem: Any, rows: Rows, estimator: Estimator) -> list[Heat]:
    """The gradient lanes. One that starts afresh comes first, to show how much luck matters."""
    heats = [
        Heat("restart", margin, descent_lane(estimator, from_pattern, 10), 21),
        Heat("polish", margin, descent_lane(estimator, from_nearest, 15, 0.25), 31),
        Heat("kick", margin, descent_lane(estimator, from_kick, 8), 17),
        Heat("restart", duel_margin, descent_lane(estimator, from_pattern, 10), 21),
        Heat("kick", guided_margin, descent_lane(estimator, from_kick, 8), 17),
        Heat("restart", duel_margin, descent_lane(estimator, from_pattern, 8), 17),
    ]
    # Where all values can go as far as one can, a restart already wakes all that can be woken.
    if size_of_ones(problem, rows) > 1:
        lane = partial(inward_lane, estimator=estimator)
        heats.insert(0, Heat("inward", margin, lane, 2 * INWARD_STEPS + 1))
    return heats


def race(
    problem: Any,
    rows: Rows,
    *,
    estimator: Estimator,
    proposal: Proposal,
    effort: int = 160,
    overtime: float = 1.75,
    persistence: float = 8.0,
    rivals: int = 9,
) -> Iterator[None]:
    """Cheap lanes for all images, then ever more lanes for those that are nearest to breaking.

    Those get `effort` passes for each survivor, or up to four times as many while images still
    fall: the race goes on to `overtime` times the passes of its last break.
    """
    model = problem.model
    opening(problem, rows, estimator)
    yield
    yield from race_rivals(problem, rows, estimator, rivals)
    blind = search_heat(AroundNearest(proposal), 40)
    if gradients_mislead(problem, rows, blind):
        yield
        steps = int(min(5000, (model.pool - model.spent) / len(rows.lead) / 2))
        run_heat(problem, rows, search_heat(proposal, steps), rows.lead.argsort())
    yield

    heats = [*final_heats(problem, rows, estimator), blind]
    # An L1 ball has a local optimum for every choice of a few values, so luck matters more.
    is_rugged = size_of_ones(problem, rows) >= rows.low[0].numel()
    effort *= 3 if is_rugged else 1
    started, most = model.spent, 4 * effort * max(len(rows.lead), FEWEST)
    rows.tries, spread = torch.zeros_like(rows.lead), math.inf
    for turn in itertools.count():
        worths = torch.tensor([each.worth for each in heats], device="cpu")
        odds = worths + 0.25 * worths.mean() + 1e-12
        heat = heats[turn if turn < len(heats) else int(odds.multinomial(1))]
        earned = min(overtime * int(problem.credit.after.max()), started + most)
        # Where most images fell, more of the survivors are near the boundary.
        funded = max(len(rows.lead), min(2 * len(rows.lead), len(model.passes) // 2), FEWEST)
        budget = max(started + effort * funded, earned)
        allowance = (model.pool if math.isfinite(model.pool) else budget) - model.spent
        count = min(max(len(rows.lead) // 3, 16), int(allowance // heat.cost))
        # An image's next lanes are ever less likely to break it.
        upcoming = rows.tries[:, None] + torch.arange(1, 9, device=rows.tries.device)
        blur = spread / 4 if is_rugged and turn else 0  # so that no one image takes it all
        distance = ((rows.lead[:, None].abs() + blur) * upcoming).flatten()
        chosen = distance.argsort()[: max(count, 0)]
        owners = chosen[distance[chosen] < persistence**2 * spread] // 8
        if not len(owners):
            return
        before = rows.lead
        leads = (run_duels if heat.loss is duel_margin else run_heat)(problem, rows, heat, owners)
        gained = ((before - rows.lead) / before.abs()).nan_to_num(0).clamp(0, 1)
        rows.tries.index_add_(0, owners, torch.ones_like(leads))
        rows.tries *= 1 - gained
        worth = float(gained.square().sum()) / len(owners) / heat.cost
        heat.worth = worth if turn < len(heats) else 0.7 * heat.worth + 0.3 * worth
        if heat.name in ("inward", "restart") and heat.loss is margin:
            # How much fresh starts differ says how far a lucky one could still go.
            differs = float((leads.relu() - before[owners]).abs().nan_to_num(0, 0).mean())
            spread = differs if not turn else max(differs, 0.5 * spread + 0.5 * differs)
        yield
