"""Optimisers that are made of other optimisers."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from advgen.templates.blocks.model import BudgetSpent
from advgen.templates.blocks.problem import Loss, Optimizer, Problem
from advgen.templates.blocks.rows import UNSET, Rows


def until_spent(problem: Problem, rows: Rows, *, optimizer: Optimizer) -> Iterator[None]:
    """End the search, with the best point so far, when the model refuses another pass."""
    with suppress(BudgetSpent):
        yield from optimizer(problem, rows)


def run_afresh(problem: Problem, rows: Rows, optimizer: Optimizer) -> Iterator[None]:
    """One whole run of an optimiser, in which no block remembers anything of an earlier run."""
    rows.states.clear()
    yield from optimizer(problem, rows)
    yield


def restarts(
    problem: Problem, rows: Rows, *, optimizer: Optimizer, runs: int = 5
) -> Iterator[None]:
    for _ in range(runs):
        yield from run_afresh(problem, rows, optimizer)


def cascade(problem: Problem, rows: Rows, *, optimizers: Sequence[Optimizer]) -> Iterator[None]:
    """Each optimiser takes the rows that those before it left."""
    for optimizer in optimizers:
        yield from run_afresh(problem, rows, optimizer)


def with_loss(problem: Problem, rows: Rows, *, loss: Loss, optimizer: Optimizer) -> Iterator[None]:
    return optimizer(replace(problem, loss=loss), rows)


def with_progress(problem: Problem, rows: Rows, *, optimizer: Optimizer) -> Iterator[None]:
    """Tells the loss, in `rows.progress`, how far the optimiser's schedule has come."""

    def announcing(steps: int) -> Iterator[float]:
        for progress in problem.model.schedule(steps):
            rows.progress = progress
            yield progress

    model = copy.copy(problem.model)  # it shares the counters
    vars(model)["schedule"] = announcing
    rows.progress = 0.0
    return optimizer(replace(problem, model=model), rows)


def shrinking_ball(problem: Problem, rows: Rows, *, optimizer: Optimizer) -> Iterator[None]:
    """SEA's radius reduction: runs at 2 and 1.5 times the radius lead to the one that counts."""
    rows.delta = UNSET
    for factor in 2.0, 1.5:
        with rows.within(factor * rows.radius):
            yield from run_afresh(replace(problem, keeper=lambda *_: None), rows, optimizer)
    yield from run_afresh(problem, rows, optimizer)


def evasion_sweep(problem: Problem, rows: Rows, *, optimizer: Optimizer) -> Iterator[None]:
    """Runs that heed the alarms more or less, since their scale is unknown.

    Runs in smaller balls follow, for detectors that notice large changes but give no gradient.
    """
    for scale, share in (1, 1), (0, 1), (100, 1), (0.1, 1), (1, 0.7), (1, 0.4), (1, 0.15):
        rows.alarm_scale = scale
        with rows.within(share * rows.radius):
            yield from run_afresh(problem, rows, optimizer)
