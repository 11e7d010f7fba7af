"""Optimisers that are made of other optimisers."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch

from advgen.templates.blocks.losses import missed
from advgen.templates.blocks.model import BudgetSpent
from advgen.templates.blocks.problem import Loss, Optimizer, Problem
from advgen.templates.blocks.rows import Rows


def until_spent(problem: Problem, rows: Rows, *, optimizer: Optimizer) -> Iterator[None]:
    """End the search, with the best point so far, when the model refuses another pass."""
    with suppress(BudgetSpent):
        yield from optimizer(problem, rows)


def afresh(problem: Problem, rows: Rows, optimizer: Optimizer) -> Iterator[None]:
    """One whole run of an optimiser, which inherits no momentum from the last."""
    vars(rows).pop("velocity", None)
    yield from optimizer(problem, rows)
    yield


def restarts(
    problem: Problem, rows: Rows, *, optimizer: Optimizer, runs: int = 5
) -> Iterator[None]:
    for _ in range(runs):
        yield from afresh(problem, rows, optimizer)


def cascade(problem: Problem, rows: Rows, *, optimizers: Sequence[Optimizer]) -> Iterator[None]:
    """Each optimiser takes the rows that those before it left."""
    for optimizer in optimizers:
        yield from afresh(problem, rows, optimizer)


def with_loss(problem: Problem, rows: Rows, *, loss: Loss, optimizer: Optimizer) -> Iterator[None]:
    return optimizer(replace(problem, loss=loss), rows)


@contextmanager
def rationed(model: Any, shares: int) -> Iterator[None]:
    """Within it, a model that has limits allows only one share of what is left."""
    if not hasattr(model, "left") or math.isinf(model.left()):
        yield
        return
    limits, held = (model.max_queries, model.max_passes), model.left() * (shares - 1) // shares
    model.max_queries, model.max_passes = (limit - held for limit in limits)
    try:
        with suppress(BudgetSpent):
            yield
    finally:
        model.max_queries, model.max_passes = limits


def attempt(problem: Problem, rows: Rows, optimizer: Optimizer, to_go: int) -> Iterator[None]:
    """One of `to_go` runs, after which `rows.ever_met` says whether it ever met the goal."""

    def noting(_: Problem, rows: Rows, outcome: Rows) -> None:
        rows.ever_met = rows.ever_met | (outcome.met > 0)
        problem.keeper(problem, rows, outcome)

    rows.ever_met = torch.zeros_like(rows.met, dtype=torch.bool)
    with rationed(problem.model, to_go):
        yield from afresh(replace(problem, keeper=noting), rows, optimizer)


def penalty_search(
    problem: Problem, rows: Rows, *, optimizer: Optimizer, rounds: int = 9
) -> Iterator[None]:
    """Find the heaviest penalty under which the goal is still met: by tens, then by bisection."""
    rows.penalty = torch.ones_like(rows.met)
    rows.light, rows.heavy = torch.zeros_like(rows.met), torch.full_like(rows.met, math.inf)
    for to_go in range(rounds, 0, -1):
        yield from attempt(problem, rows, optimizer, to_go)
        rows.light = torch.where(rows.ever_met, rows.penalty, rows.light)
        rows.heavy = torch.where(rows.ever_met, rows.heavy, rows.penalty)
        between = (rows.light * rows.heavy).sqrt()
        rows.penalty = between.clamp(rows.penalty / 10, rows.penalty * 10)


def radius_search(
    problem: Problem, rows: Rows, *, optimizer: Optimizer, rounds: int = 12
) -> Iterator[None]:
    """Find the smallest ball in which a bounded optimiser meets the goal, by bisection."""
    # Only the criterion matters here, and a loss may depend on the progress of a run.
    replace(problem, loss=missed).evaluate(rows, torch.zeros_like(rows.low))
    yield
    rows.enough = problem.distance.size(torch.maximum(rows.high, -rows.low), rows)
    rows.too_small = rows.enough * 1e-5
    for to_go in range(rounds, 0, -1):
        rows.radius = (rows.too_small * rows.enough).sqrt().view(-1, 1, 1, 1)
        yield from attempt(problem, rows, optimizer, to_go)
        rows.enough = rows.enough.minimum(rows.smallest)
        rows.too_small = torch.where(rows.ever_met, rows.too_small, rows.radius.flatten())
        rows.too_small = rows.too_small.minimum(0.98 * rows.enough)
