"""Short descents, many at once, several of which may share an image.

A run is a row of its own. Its `delta` starts as the nearest point that is known for the image.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from advgen.templates.blocks.gradients.averaging import Momentum
from advgen.templates.blocks.gradients.softening import softened
from advgen.templates.blocks.losses import log_odds, margin, rival_margin
from advgen.templates.blocks.optimizers.combinators import until_spent, with_progress
from advgen.templates.blocks.optimizers.gradient.descent import descend
from advgen.templates.blocks.problem import Estimator, Loss, Optimizer, Problem, Start
from advgen.templates.blocks.rows import Column, Outcome, Rows, choose

INWARD_STEPS = 14


def guided_margin(scores: Tensor, rows: Rows) -> Tensor:
    """The margin's value with the gradient of the log-odds, which heeds all rivals at once."""
    smooth = log_odds(scores, rows)
    return margin(scores.detach(), rows) + (smooth - smooth.detach())


def duel_margin(scores: Tensor, rows: Rows) -> Tensor:
    """To leave a label it is enough to lose to one rival; to reach one, all must be beaten."""
    return rival_margin(scores, rows).where(rows.sign > 0, margin(scores, rows))


def run_all(problem: Problem, runs: Rows, loss: Loss, optimizer: Optimizer) -> Outcome:
    """For each run, the `delta` of its lowest loss, and that `loss`, or -inf at a success."""
    lowest = runs.low.new_full((len(runs.low),), math.inf)

    def keep_nearest(problem: Problem, runs: Rows, outcome: Outcome) -> None:
        runs.done = runs.done | (outcome.met > 0)
        better = (outcome.met > 0) | ((outcome.loss < lowest[runs.slot]) & ~runs.done)
        lowest[runs.slot] = choose(better, outcome.loss, lowest[runs.slot])
        runs.best = choose(better, outcome.delta, runs.best)
        runs.met = runs.met.maximum(outcome.met)

    within_budget = partial(until_spent, optimizer=optimizer)
    found = replace(problem, loss=loss, keeper=keep_nearest).search(runs, within_budget)
    return replace(found, loss=lowest.masked_fill(found.met > 0, -math.inf))


def from_nearest(problem: Problem, runs: Rows) -> Tensor:
    return runs.delta


def coarse_pattern(like: Tensor, most_cells: int) -> Tensor:
    """Gaussian noise that is constant on the cells of a grid, whose fineness is random."""
    cells = round(2 * (most_cells / 2) ** float(torch.rand((), device="cpu")))
    noise = like.new_empty(*like.shape[:2], cells, cells).normal_()
    return functional.interpolate(noise, like.shape[2:]) + 0.01 * torch.randn_like(like)


def from_pattern(problem: Problem, runs: Rows) -> Tensor:
    """Coarse patterns differ more in their effect than noise does, which averages out."""
    pattern = coarse_pattern(runs.low, max(runs.low.shape[2:]))
    direction = problem.distance.steepest(pattern, runs.best, runs.ball)
    return problem.distance.project(runs.radius * direction, runs.ball)


def from_kick(problem: Problem, runs: Rows) -> Tensor:
    """The nearest point so far, with about a third of it drawn anew."""
    redrawn = coarse_pattern(runs.low[:, :1], 7) > 0.4
    return problem.distance.project(
        from_pattern(problem, runs).where(redrawn, runs.delta), runs.ball
    )


def descent_run(
    estimator: Estimator, start: Start, steps: int, step: float = 1.0, width: float = 0.0
) -> Optimizer:
    """With a `width`, on softened gradients. Those are steady, and momentum would only lag."""
    run = partial(descend, start=start, steps=steps, step=step, anneal=0.95)
    if not width:
        return partial(run, estimator=Momentum(estimator=estimator, decay=0.4))

    def annealed(problem: Problem, runs: Rows) -> Iterator[None]:
        # Runs from one point would all be the same at one width.
        drawn = width * 2 ** float(torch.empty((), device="cpu").uniform_(-0.7, 0.7))
        soft = partial(softened, estimator=estimator, relu_width=drawn)
        return with_progress(problem, runs, optimizer=partial(run, estimator=soft))

    return annealed


def inward_run(problem: Problem, runs: Rows, *, estimator: Estimator) -> Iterator[None]:
    """From heavy noise far outside the ball, through ever smaller balls, into the true one.

    The noise wakes units whose gradient is zero near the image. An L1 or L2 ball has room to wake
    a few of them, but no descent from inside finds out which.
    """
    steadied = Momentum(estimator=estimator, decay=0.5)
    reach = runs.track(Column(values=10 ** (0.5 + 0.5 * torch.rand_like(runs.radius))))
    noise = 0.07 ** torch.rand_like(runs.radius) * torch.randn_like(runs.low)
    runs.delta = (noise * (runs.high - runs.low)).clamp_(runs.low, runs.high)
    for step in range(INWARD_STEPS):
        shrinking = max(0, 1 - step / (0.4 * INWARD_STEPS))
        outcome = steadied(problem, runs, runs.delta)
        if step > 0.4 * INWARD_STEPS + 1:  # only now is the point that was measured admissible
            problem.keeper(problem, runs, outcome)
        ball = runs.ball.resized(runs.radius * reach.values**shrinking)
        length = ball.radius * (0.2 + 1.8 * math.cos(step / INWARD_STEPS * math.pi / 2) ** 2)
        direction = problem.distance.steepest(outcome.gradient, runs.delta, ball)
        runs.delta = problem.distance.project(runs.delta.addcmul(length, direction), ball)
        yield
    problem.evaluate(runs, runs.delta)
