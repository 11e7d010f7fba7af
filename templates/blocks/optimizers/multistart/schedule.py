"""Multistart descent: one budget for all images, spent where a break is likeliest."""

import itertools
import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from advgen.templates.blocks.losses import margin
from advgen.templates.blocks.optimizers.gradient.starts import clean_start
from advgen.templates.blocks.optimizers.multistart.rounds import (
    Nearness,
    RunKind,
    run_duels,
    run_round,
)
from advgen.templates.blocks.optimizers.multistart.runs import (
    INWARD_STEPS,
    descent_run,
    duel_margin,
    from_kick,
    from_nearest,
    from_pattern,
    guided_margin,
    inward_run,
)
from advgen.templates.blocks.problem import Estimator, Loss, Start
from advgen.templates.blocks.rows import Rows

FEWEST = 8  # fewer survivors get the budget of so many, having no others to draw on
MOST_EFFORT = 2.5  # times the usual, while images still fall
WIDTH = 0.3  # of the softened ReLUs in the first runs
QUEUED = 8  # the most runs that one image gets in a round


def kind_of(
    estimator: Estimator, loss: Loss, start: Start, steps: int, step: float = 1, width: float = 0
) -> RunKind:
    run = descent_run(estimator, start, steps, step, width)
    return RunKind(loss, run, steps, has_random_start=start in (from_pattern, from_kick))


def try_rivals(
    problem: Any, rows: Rows, state: Nearness, estimator: Estimator, rivals: int
) -> Iterator[None]:
    """One step towards each likely rival class; then more for the pairs that came nearest.

    Nearness is the margin that is left over the margin that was won: a class that starts far
    behind but gains fast will go on gaining.
    """
    scores = problem.model.read(rows)
    rivals = min(rivals, scores.shape[1] - 1)
    others = scores.scatter(1, rows.labels[:, None], -math.inf).flatten(1).topk(rivals)
    state.rivals = others.indices
    state.gaps = scores.gather(1, rows.labels[:, None]).flatten(1) - others.values
    state.pairs, state.duels = torch.full_like(state.gaps, math.inf), torch.zeros_like(state.gaps)
    first_step = kind_of(estimator, duel_margin, clean_start, 1, 1, WIDTH)
    for rank in range(rivals):
        leaving = (rows.sign.flatten() > 0).nonzero()[:, 0]
        rival = state.rivals[leaving, rank]
        state.pairs[leaving, rank] = run_round(problem, rows, state, first_step, leaving, rival)
        yield
    for steps, share in (4, 1.5), (10, 0.3):
        margins = state.pairs.view(-1)
        count = min(int(share * max(len(state.margin), FEWEST)), int(margins.isfinite().sum()))
        pairs = (margins / (state.gaps.flatten() - margins).clamp(min=1e-20)).argsort()[:count]
        kind = kind_of(estimator, duel_margin, clean_start, steps, 1.5, WIDTH)
        found = run_round(
            problem, rows, state, kind, pairs // rivals, state.rivals.flatten()[pairs]
        )
        margins[pairs] = margins[pairs].minimum(found)
        yield


def size_of_ones(problem: Any, rows: Rows) -> float:
    """Of a change of one in every value: 1 under Linf, and the number of values under L1."""
    return float(problem.distance.size(torch.ones_like(rows.low[:1]), rows.ball[:1]))


def run_kinds(problem: Any, rows: Rows, estimator: Estimator) -> list[RunKind]:
    """One that starts afresh comes first, to show how much luck matters."""
    kind = partial(kind_of, estimator)
    kinds = [
        kind(guided_margin, from_pattern, steps=10, step=2, width=0.4),
        # Softening again lets the nearest point out of its local optimum.
        kind(guided_margin, from_nearest, steps=12, step=1.5, width=0.5),
        kind(duel_margin, from_nearest, steps=12, step=1.5, width=0.5),
        kind(margin, from_nearest, steps=10, step=0.5, width=0.08),
        kind(duel_margin, from_pattern, steps=10, step=2, width=0.3),
        kind(margin, from_kick, steps=8),
    ]
    # Where all values can go as far as one can, a restart already wakes all that can be woken.
    if size_of_ones(problem, rows) > 1:
        run = partial(inward_run, estimator=estimator)
        kinds.insert(0, RunKind(margin, run, INWARD_STEPS, has_random_start=True))
    return kinds


def multistart(
    problem: Any,
    rows: Rows,
    *,
    estimator: Estimator,
    effort: int = 100,
    overtime: float = 1.5,
    persistence: float = 8.0,
    rivals: int = 9,
) -> Iterator[None]:
    """Cheap runs for all images, then ever more runs for those that are nearest to breaking.

    Those get `effort` passes for each survivor, or up to 2.5 times as many while images still
    fall: the search goes on to `overtime` times the passes of its last break.
    """
    model, images = problem.model, len(rows.index)
    unknown = torch.full_like(rows.met, math.inf)
    state = rows.track(Nearness(margin=unknown, nearest=torch.zeros_like(rows.low)))
    steps = int(min(4, (model.pool - model.spent) / images / 2 - 0.5))
    opening = kind_of(estimator, guided_margin, from_nearest, steps, 1.5, WIDTH)
    run_round(problem, rows, state, opening, rows.slot)
    yield
    yield from try_rivals(problem, rows, state, estimator, rivals)

    kinds = run_kinds(problem, rows, estimator)
    # An L1 ball has a local optimum for every choice of a few values, so luck matters more.
    is_rugged = size_of_ones(problem, rows) >= rows.low[0].numel()
    effort *= 3 if is_rugged else 1
    started, most = model.spent, MOST_EFFORT * effort * max(len(state.margin), FEWEST)
    state.tries, spread = torch.zeros_like(state.margin), math.inf
    for turn in itertools.count():
        worths = torch.tensor([each.worth for each in kinds], device="cpu")
        odds = worths + 0.25 * worths.mean() + 1e-12
        kind = kinds[turn if turn < len(kinds) else int(odds.multinomial(1))]
        earned = min(overtime * state.last_break, started + most)
        # Where most images fell, more of the survivors are near the boundary.
        funded = max(len(state.margin), min(2 * len(state.margin), images // 2), FEWEST)
        budget = max(started + effort * funded, earned)
        allowance = (model.pool if math.isfinite(model.pool) else budget) - model.spent
        count = min(max(len(state.margin) // 3, 16), int(allowance // kind.cost))
        # An image's next runs are ever less likely to break it.
        upcoming = state.tries[:, None] + torch.arange(1, QUEUED + 1, device=state.tries.device)
        blur = spread / 4 if turn else 0  # so that no one image takes it all
        distance = (state.margin[:, None].abs() + blur) * upcoming
        if not kind.has_random_start:  # two such runs on one image would be the same
            distance[:, 1:] = math.inf
        distance = distance.flatten()
        chosen = distance.argsort()[: max(count, 0)]
        owners = chosen[distance[chosen] < persistence**2 * spread] // QUEUED
        if not len(owners):
            return
        before = state.margin
        run = run_duels if kind.loss is duel_margin else run_round
        margins = run(problem, rows, state, kind, owners)
        gained = ((before - state.margin) / before.abs()).nan_to_num(0).clamp(0, 1)
        state.tries.index_add_(0, owners, torch.ones_like(margins))
        state.tries *= 1 - gained
        worth = float(gained.square().sum()) / len(owners) / kind.cost
        kind.worth = worth if turn < len(kinds) else 0.7 * kind.worth + 0.3 * worth
        if kind is kinds[0]:
            # How much fresh starts differ says how far a lucky one could still go.
            differs = float((margins.relu() - before[owners]).abs().nan_to_num(0, 0).mean())
            spread = differs if not turn else max(differs, 0.5 * spread + 0.5 * differs)
        yield
