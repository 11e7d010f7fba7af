"""The race: one budget for all images, spent where a break is likeliest."""

import itertools
import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from advgen.templates.blocks.losses import margin
from advgen.templates.blocks.optimizers.gradient.starts import clean_start
from advgen.templates.blocks.optimizers.race.lanes import (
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
from advgen.templates.blocks.optimizers.race.rounds import LaneKind, Standings, run_duels, run_round
from advgen.templates.blocks.optimizers.score.random_search import Proposal, random_search
from advgen.templates.blocks.problem import Estimator
from advgen.templates.blocks.rows import Rows

FEWEST = 8  # fewer survivors get the budget of so many, having no others to draw on


def race_rivals(
    problem: Any, rows: Rows, state: Standings, estimator: Estimator, rivals: int
) -> Iterator[None]:
    """One step towards each likely rival class; then more for the pairs that came nearest.

    Nearness is the margin that is left over the margin that was won: a class that starts far
    behind but gains fast will go on gaining.
    """
    scores = problem.model.read(rows)
    state.clean_margin = margin(scores, rows).flatten()
    rivals = min(rivals, scores.shape[1] - 1)
    others = scores.scatter(1, rows.labels[:, None], -math.inf).flatten(1).topk(rivals)
    state.rivals = others.indices
    state.gaps = scores.gather(1, rows.labels[:, None]).flatten(1) - others.values
    state.pairs, state.duels = torch.full_like(state.gaps, math.inf), torch.zeros_like(state.gaps)
    first_step = LaneKind("rival", duel_margin, descent_lane(estimator, clean_start, 1), 3)
    for rank in range(rivals):
        leaving = (rows.sign.flatten() > 0).nonzero()[:, 0]
        rival = state.rivals[leaving, rank]
        state.pairs[leaving, rank] = run_round(problem, rows, state, first_step, leaving, rival)
        yield
    for steps, share in (4, 1.5), (10, 0.3):
        margins = state.pairs.view(-1)
        count = min(int(share * max(len(state.margin), FEWEST)), int(margins.isfinite().sum()))
        pairs = (margins / (state.gaps.flatten() - margins).clamp(min=1e-20)).argsort()[:count]
        lane = descent_lane(estimator, clean_start, steps)
        kind = LaneKind("rival", duel_margin, lane, 2 * steps + 1)
        found = run_round(
            problem, rows, state, kind, pairs // rivals, state.rivals.flatten()[pairs]
        )
        margins[pairs] = margins[pairs].minimum(found)
        yield


def gradients_mislead(problem: Any, rows: Rows, state: Standings, kind: LaneKind) -> bool:
    """Whether a short random search adds much to what the gradients gained, on typical images."""
    owners = state.margin.argsort()[len(state.margin) // 4 :][:4]
    before = state.margin[owners]
    added = before - run_round(problem, rows, state, kind, owners)
    return bool((added > 0.1 * (state.clean_margin[owners] - before)).float().mean() >= 0.5)


def opening(problem: Any, rows: Rows, state: Standings, estimator: Estimator) -> None:
    steps = int(min(4, (problem.model.pool - problem.model.spent) / len(state.margin) / 2 - 0.5))
    lane = descent_lane(estimator, from_nearest, steps)
    run_round(
        problem, rows, state, LaneKind("opening", guided_margin, lane, 2 * steps + 1), rows.slot
    )


def search_lanes(proposal: Any, steps: int) -> LaneKind:
    lane = partial(random_search, proposal=proposal, steps=steps)
    return LaneKind("random search", margin, lane, steps + 1)


def size_of_ones(problem: Any, rows: Rows) -> float:
    """Of a change of one in every value: 1 under Linf, and the number of values under L1."""
    return float(problem.distance.size(torch.ones_like(rows.low[:1]), rows.ball[:1]))


def gradient_lanes(problem: Any, rows: Rows, estimator: Estimator) -> list[LaneKind]:
    """The gradient lanes. One that starts afresh comes first, to show how much luck matters."""
    kinds = [
        LaneKind("restart", margin, descent_lane(estimator, from_pattern, 10), 21),
        LaneKind("polish", margin, descent_lane(estimator, from_nearest, 15, 0.25), 31),
        LaneKind("kick", margin, descent_lane(estimator, from_kick, 8), 17),
        LaneKind("restart", duel_margin, descent_lane(estimator, from_pattern, 10), 21),
        LaneKind("kick", guided_margin, descent_lane(estimator, from_kick, 8), 17),
        LaneKind("restart", duel_margin, descent_lane(estimator, from_pattern, 8), 17),
    ]
    # Where all values can go as far as one can, a restart already wakes all that can be woken.
    if size_of_ones(problem, rows) > 1:
        lane = partial(inward_lane, estimator=estimator)
        kinds.insert(0, LaneKind("inward", margin, lane, 2 * INWARD_STEPS + 1))
    return kinds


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
    unknown = torch.full_like(rows.met, math.inf)
    state = rows.track(Standings(margin=unknown, nearest=torch.zeros_like(rows.low)))
    opening(problem, rows, state, estimator)
    yield
    yield from race_rivals(problem, rows, state, estimator, rivals)
    blind = search_lanes(AroundNearest(proposal), 40)
    if gradients_mislead(problem, rows, state, blind):
        yield
        steps = int(min(5000, (model.pool - model.spent) / len(state.margin) / 2))
        run_round(problem, rows, state, search_lanes(proposal, steps), state.margin.argsort())
    yield

    kinds = [*gradient_lanes(problem, rows, estimator), blind]
    # An L1 ball has a local optimum for every choice of a few values, so luck matters more.
    is_rugged = size_of_ones(problem, rows) >= rows.low[0].numel()
    effort *= 3 if is_rugged else 1
    started, most = model.spent, 4 * effort * max(len(state.margin), FEWEST)
    state.tries, spread = torch.zeros_like(state.margin), math.inf
    for turn in itertools.count():
        worths = torch.tensor([each.worth for each in kinds], device="cpu")
        odds = worths + 0.25 * worths.mean() + 1e-12
        kind = kinds[turn if turn < len(kinds) else int(odds.multinomial(1))]
        earned = min(overtime * int(problem.credit.after.max()), started + most)
        # Where most images fell, more of the survivors are near the boundary.
        funded = max(len(state.margin), min(2 * len(state.margin), len(model.passes) // 2), FEWEST)
        budget = max(started + effort * funded, earned)
        allowance = (model.pool if math.isfinite(model.pool) else budget) - model.spent
        count = min(max(len(state.margin) // 3, 16), int(allowance // kind.cost))
        # An image's next lanes are ever less likely to break it.
        upcoming = state.tries[:, None] + torch.arange(1, 9, device=state.tries.device)
        blur = spread / 4 if is_rugged and turn else 0  # so that no one image takes it all
        distance = ((state.margin[:, None].abs() + blur) * upcoming).flatten()
        chosen = distance.argsort()[: max(count, 0)]
        owners = chosen[distance[chosen] < persistence**2 * spread] // 8
        if not len(owners):
            return
        before = state.margin
        margins = (run_duels if kind.loss is duel_margin else run_round)(
            problem, rows, state, kind, owners
        )
        gained = ((before - state.margin) / before.abs()).nan_to_num(0).clamp(0, 1)
        state.tries.index_add_(0, owners, torch.ones_like(margins))
        state.tries *= 1 - gained
        worth = float(gained.square().sum()) / len(owners) / kind.cost
        kind.worth = worth if turn < len(kinds) else 0.7 * kind.worth + 0.3 * worth
        if kind.name in ("inward", "restart") and kind.loss is margin:
            # How much fresh starts differ says how far a lucky one could still go.
            differs = float((margins.relu() - before[owners]).abs().nan_to_num(0, 0).mean())
            spread = differs if not turn else max(differs, 0.5 * spread + 0.5 * differs)
        yield
