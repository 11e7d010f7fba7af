"""Attacks that step onto the linearised decision boundary: DeepFool and FAB."""

from collections.abc import Iterator

import torch

from advgen.templates.blocks.core.tensors import total
from advgen.templates.blocks.optimizers.minimum_norm.hyperplanes import step_to_hyperplane
from advgen.templates.blocks.problem import Estimator, Problem
from advgen.templates.blocks.rows import Rows, choose, per_row


def deepfool(
    problem: Problem,
    rows: Rows,
    *,
    estimator: Estimator,
    steps: int = 50,
    beyond: float = 0.02,
) -> Iterator[None]:
    """Step a little past the nearest hyperplane until the goal is met, then back along the ray."""
    rows.delta = torch.zeros_like(rows.low)
    for _ in problem.model.schedule(steps):
        outcome = problem.evaluate(rows, rows.delta, estimator)
        # Never less than what rounding would swallow, or a point on the boundary would stay there.
        least = 1e-4 * total(outcome.gradient * rows.delta).flatten().abs()
        excess = (1 + beyond) * outcome.loss.abs().maximum(least)
        step = step_to_hyperplane(problem, rows, rows.delta, outcome.gradient, excess)
        rows.delta = problem.distance.project(rows.delta + step, rows.ball)
        crossed = problem.evaluate(rows, rows.delta).met > 0
        if (which := (crossed & ~rows.done).nonzero()[:, 0]).numel():
            finished = rows[which]
            back_along_ray(problem, finished)
            rows.best = rows.best.index_copy(0, which, finished.best)
            rows.met = rows.met.index_copy(0, which, finished.met)
            rows.smallest = rows.smallest.index_copy(0, which, finished.smallest)
        rows.done = rows.done | crossed
        yield


def back_along_ray(problem: Problem, rows: Rows) -> None:
    """Bisect between `rows.delta`, which meets the goal, and the clean image; nearby at first."""
    short, enough = torch.zeros_like(rows.radius), torch.ones_like(rows.radius)
    for _ in range(6):
        scale = ((short + enough) / 2).maximum(enough - 0.03 - 2 * (1 - enough))
        met = problem.evaluate(rows, scale * rows.delta).met > 0
        short, enough = choose(met, short, scale), choose(met, scale, enough)


def adaptive_boundary(
    problem: Problem,
    rows: Rows,
    *,
    estimator: Estimator,
    steps: int = 350,
    beyond: float = 0.05,
    pull: float = 0.1,
    retreat: float = 0.1,
    runs: int = 2,
) -> Iterator[None]:
    """FAB: step past the hyperplane, with a bias to the clean image; retreat on success."""
    size, begun = problem.distance.size, 0
    rows.delta = torch.zeros_like(rows.low)
    for overall in problem.model.schedule(steps):
        run, progress = divmod(overall * runs, 1)
        if run > begun:  # from noise of half the best size
            noise, half = torch.randn_like(rows.low), rows.smallest.nan_to_num(posinf=0) / 2
            rows.delta = problem.distance.project(
                noise * per_row(half / size(noise, rows.ball)), rows.ball
            )
            begun += 1
        outcome = problem.evaluate(rows, rows.delta, estimator)
        gained = total(outcome.gradient * rows.delta).flatten()
        # The aim is just past the hyperplane, or the steps would settle on it and never retreat.
        excess = outcome.loss + 1e-3 * gained.abs()
        at_clean = excess - gained
        near = step_to_hyperplane(problem, rows, rows.delta, outcome.gradient, excess)
        direct = step_to_hyperplane(problem, rows, 0 * rows.delta, outcome.gradient, at_clean)
        bias = (
            size(near, rows.ball) / (size(near, rows.ball) + size(direct, rows.ball))
        ).nan_to_num(0)
        stretch = 1 + beyond
        moved = (rows.delta + stretch * near).lerp(stretch * direct, per_row(bias.clamp(max=pull)))
        trial = problem.evaluate(rows, problem.distance.project(moved, rows.ball))
        fade = min(1, 3 * (1.01 - progress))  # so that a run's last steps settle on the boundary
        rows.delta = choose(trial.met > 0, (1 - retreat * fade) * trial.delta, trial.delta)
        yield
