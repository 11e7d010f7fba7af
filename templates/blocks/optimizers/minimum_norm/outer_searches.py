"""Searches for the smallest perturbation around an optimiser that takes a ball or a penalty."""

import math
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import torch
from torch import Tensor

from advgen.templates.blocks.constraints.norms import widest_radius
from advgen.templates.blocks.model import BudgetSpent, Model
from advgen.templates.blocks.optimizers.combinators import run_afresh
from advgen.templates.blocks.problem import Optimizer, Problem
from advgen.templates.blocks.rows import (
    UNSET,
    Column,
    Outcome,
    Rows,
    Table,
    choose,
    per_row,
    record,
)


@contextmanager
def budget_share(model: Model, parts: int) -> Iterator[None]:
    """Within it, a model that has limits allows only one share of what is left."""
    if math.isinf(model.left()):
        yield
        return
    limits, held = (model.max_queries, model.max_passes), model.left() * (parts - 1) // parts
    model.max_queries, model.max_passes = (limit - held for limit in limits)
    try:
        with suppress(BudgetSpent):
            yield
    finally:
        model.max_queries, model.max_passes = limits


def attempt(
    problem: Problem, rows: Rows, optimizer: Optimizer, to_go: int
) -> Generator[None, None, Tensor]:
    """One of `to_go` runs. It returns whether each row met the goal at any point of it."""
    ever_met = rows.track(Column(values=torch.zeros_like(rows.done)))

    def noting(_: Problem, rows: Rows, outcome: Outcome) -> None:
        ever_met.values = ever_met.values | (outcome.met > 0)
        problem.keeper(problem, rows, outcome)

    with budget_share(problem.model, to_go):
        yield from run_afresh(replace(problem, keeper=noting), rows, optimizer)
    return ever_met.values


@record
class Bracket(Table):
    """The interval of a bisection, and the value that is being tried."""

    lower: Tensor
    upper: Tensor
    tried: Tensor = UNSET


def penalty_search(
    problem: Problem, rows: Rows, *, optimizer: Optimizer, rounds: int = 9
) -> Iterator[None]:
    """Find the heaviest penalty under which the goal is still met: by tens, then by bisection."""
    ones = torch.ones_like(rows.met)
    scale = rows.track(Bracket(lower=0 * ones, upper=math.inf * ones, tried=ones))
    for to_go in range(rounds, 0, -1):
        rows.penalty_scale = scale.tried
        met = yield from attempt(problem, rows, optimizer, to_go)
        scale.lower = torch.where(met, scale.tried, scale.lower)
        scale.upper = torch.where(met, scale.upper, scale.tried)
        scale.tried = (scale.lower * scale.upper).sqrt().clamp(scale.tried / 10, scale.tried * 10)


def radius_search(
    problem: Problem, rows: Rows, *, optimizer: Optimizer, rounds: int = 12
) -> Iterator[None]:
    """Find the smallest ball in which a bounded optimiser meets the goal, by bisection."""
    problem.evaluate(rows, torch.zeros_like(rows.low))
    yield
    widest = widest_radius(problem, rows).flatten()
    radius = rows.track(Bracket(lower=widest * 1e-5, upper=widest))
    for to_go in range(rounds, 0, -1):
        radius.tried = (radius.lower * radius.upper).sqrt()
        with rows.within(per_row(radius.tried)):
            met = yield from attempt(problem, rows, optimizer, to_go)
        radius.upper = radius.upper.minimum(rows.smallest)
        radius.lower = torch.where(met, radius.lower, radius.tried).minimum(0.98 * radius.upper)


@record
class Shrinking(Table):
    widest: Tensor
    smallest: Tensor  # the smallest success before the current step
    cut: Tensor  # the share by which the ball is smaller than that
    waited: Tensor  # passes since the last success or change of the cut


def keep_shrinking(problem: Problem, rows: Rows, *, optimizer: Optimizer) -> Iterator[None]:
    """Find the smallest ball in one run of a bounded optimiser, which so keeps what it has learnt.

    The ball grows until the goal is met, and then stays a share below the smallest success. That
    share doubles at a quick success and halves after a long wait.
    """
    size, rows.delta, zeros = problem.distance.size, rows.best, torch.zeros_like(rows.met)
    widest = widest_radius(problem, rows).flatten()
    state = rows.track(
        Shrinking(widest=widest, smallest=rows.smallest, cut=zeros + 0.02, waited=zeros)
    )
    radius = (0.98 * rows.smallest).where(rows.smallest.isfinite(), 0.03 * widest)
    started = before = problem.model.passes.max()
    with rows.within(per_row(radius)) as ball:
        for _ in optimizer(problem, rows):
            now, old = problem.model.passes.max(), ball.radius.flatten()
            state.waited, before = state.waited + now - before, now
            found, hit = rows.smallest.isfinite(), rows.smallest < state.smallest
            stalled = state.waited > 4 + (now - started) / 8
            faster = (state.cut * (1 + (state.waited < 4))).clamp(max=0.3)
            state.cut = faster.where(hit, (state.cut / (1 + stalled * found)).clamp(min=0.002))
            grown = (old * (1 + stalled)).minimum(state.widest)
            radius = (rows.smallest * (1 - state.cut)).where(found, grown)
            state.smallest, state.waited = rows.smallest, state.waited * ~(hit | stalled)
            ball.radius, moved = per_row(radius), radius != old
            scaled = rows.delta * per_row((radius / old).nan_to_num(1, 1))
            # A count of changed values ignores scale, so there scaling would only weaken the point.
            scaled = choose(size(scaled, ball) == size(rows.delta, ball), rows.delta, scaled)
            rows.delta = choose(moved, problem.distance.project(scaled, ball), rows.delta)
            rows.loss = rows.loss.masked_fill(moved, math.nan)
            yield


def follow_radius(problem: Problem, rows: Rows, *, optimizer: Optimizer) -> Iterator[None]:
    """Try the clean image, and then shrink the ball at each success."""
    problem.evaluate(rows, torch.zeros_like(rows.low))
    yield
    yield from keep_shrinking(problem, rows, optimizer=optimizer)
