"""Attacks on a linear model of a classifier. They cost no queries, and improve as it sharpens."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from advgen.templates.blocks.constraints.norms import widest_radius
from advgen.templates.blocks.core.cosines import CosineBasis
from advgen.templates.blocks.optimizers.score.linear_model import (
    LinearFit,
    judge_with_scores,
    margins_in,
    probe_waves,
    rise,
    with_stride_weights,
)
from advgen.templates.blocks.problem import Problem
from advgen.templates.blocks.rows import Ball, Outcome, Rows, choose


def linear_minimiser(problem: Problem, ball: Ball, slope: Tensor) -> Tensor:
    """The point of the ball and the box at which a linear function is least."""
    direction = problem.distance.steepest(slope, torch.zeros_like(slope), ball)
    return problem.distance.project(2 * ball.radius * direction, ball)


def best_point(problem: Problem, rows: Rows, ball: Ball, slopes: Tensor, offsets: Tensor) -> Tensor:
    """Where the linear model meets the goal best: past any one rival, or ahead of them all."""
    leaving = rows.sign.flatten() > 0
    corners = torch.stack([linear_minimiser(problem, ball, slope) for slope in slopes.unbind(1)], 1)
    gains = -(slopes * corners).sum((2, 3, 4))
    ratio = offsets / gains.clamp(min=1e-20)
    nearest = (ratio if math.isinf(problem.eps) else offsets - gains).argmin(1)
    point = corners[torch.arange(len(corners), device=nearest.device), nearest]
    if leaving.all():
        return point
    # Frank-Wolfe on a soft maximum of the margins.
    mixed, softness = rows.delta, 0.03 * gains.mean(1, keepdim=True).clamp(min=1e-20)
    for count in range(12):
        weights = ((offsets + rise(slopes, mixed)) / softness).softmax(1).nan_to_num(0)
        slope = (weights[:, None] @ slopes.flatten(2)).view(point.shape)
        mixed = mixed.lerp(linear_minimiser(problem, ball, slope), 2 / (count + 3))
    return choose(leaving, point, problem.distance.project(1.05 * mixed, ball))


def try_point(problem: Problem, rows: Rows, fit: LinearFit, delta: Tensor) -> Outcome:
    """Move to an admissible point."""
    outcome = problem.measure(rows, delta, judge_with_scores)
    problem.keeper(problem, rows, outcome)
    rows.delta = delta
    fit.margins = margins_in(outcome.scores, rows, fit.contenders).nan_to_num(0, 0, 0)
    return outcome


def leap_within_ball(problem: Problem, rows: Rows, fit: LinearFit, slopes: Tensor) -> None:
    """Go to the linear model's best point."""
    offsets = fit.margins - rise(slopes, rows.delta)
    point = best_point(problem, rows, rows.ball, slopes, offsets)
    loss = try_point(problem, rows, fit, point).loss
    fit.best = choose(loss < fit.best_value, point, fit.best)
    fit.best_value = fit.best_value.fmin(loss)


def leap_to_boundary(problem: Problem, rows: Rows, fit: LinearFit, slopes: Tensor) -> None:
    """Go just past the linear model's nearest boundary, and correct the distance by its error."""
    widest = widest_radius(problem, rows)
    fit.radius = fit.radius.where(fit.radius.isfinite(), 0.02 * widest)
    offsets = fit.margins - rise(slopes, rows.delta)
    point = best_point(problem, rows, rows.ball.resized(fit.radius), slopes, offsets)
    for _ in range(2):
        offsets = fit.margins - rise(slopes, rows.delta)
        needed = offsets / (-rise(slopes, point)).clamp(min=1e-20)
        # Until there is a first success, go further whatever the linear model says.
        nearest = needed.amin(1).maximum(1.5 * rows.smallest.isinf())
        scale = nearest.where(rows.sign.flatten() > 0, needed.amax(1))
        scale = 1.005 * scale.nan_to_num(1).clamp(0.25, 3).view(-1, 1, 1, 1)
        fit.radius = (scale * fit.radius).minimum(widest)
        point = problem.distance.project(scale * point, rows.ball.resized(fit.radius))
        try_point(problem, rows, fit, point)
    fit.best, fit.best_value = point, rows.smallest


def unprobed_fit(problem: Problem, rows: Rows, contenders: int) -> LinearFit:
    rows.delta = torch.zeros_like(rows.low)
    clean = problem.measure(rows, rows.delta, judge_with_scores)
    problem.keeper(problem, rows, clean)
    others = clean.scores.scatter(1, rows.labels.flatten(1), -math.inf)
    rivals = others.topk(min(contenders, others.shape[1] - 1) - 1).indices
    margins = margins_in(clean.scores, rows, rivals)
    fit = LinearFit(
        basis=CosineBasis(rows.low),
        contenders=rivals,
        margins=margins,
        amplitudes=margins[:, :, None][..., :0],
        stride_weights=rows.met.new_ones(len(rows.met), 4),
        radius=rows.radius,
        best=rows.delta,
        best_value=torch.full_like(rows.met, math.inf),
    )
    return rows.track(fit)


def linearise(
    problem: Problem,
    rows: Rows,
    *,
    slopes: Callable[[Problem, Rows, LinearFit, float], Tensor],
    leap: Callable[[Problem, Rows, LinearFit, Tensor], None],
    steps: int = 5000,
    portion: float = 0.95,
    probe: float = 0.004,
    contenders: int = 9,
) -> Iterator[None]:
    """Probe more waves in each round, then leap. A search can resume from its best point."""
    budget = portion * min(steps, problem.model.left())
    last = int(problem.model.queries.max()) + budget
    fit = unprobed_fit(problem, rows, contenders)
    probed, stalls, checked, total = 0, 0, 0, len(fit.basis.order)
    while True:
        yield
        is_due = 4 * checked + 3 <= probed < total / 2
        estimate = slopes(problem, rows, fit, probe * is_due)
        if probed < total / 2:
            estimate = with_stride_weights(
                problem, rows, fit, estimate, probe * (is_due and probed > 10)
            )
        checked = probed if is_due else checked
        if estimate.any():  # before the first probe, only a prior has anything to say
            before = fit.best_value
            leap(problem, rows, fit, estimate)
            stalls = stalls + 1 if (fit.best_value < before).float().mean() < 0.3 else 0
            yield
        left = last - int(problem.model.queries.max()) - 3
        count = int(min(3 + 0.3 * probed, left, 3 * total - probed, total))
        # Where the network is far from linear, a search makes better use of a tight budget.
        if count < 1 or (stalls >= 2 and probed > 50 and budget < 2 * total):
            break
        probe_waves(problem, rows, fit, range(probed, probed + count), probe)
        probed += count
    rows.best = choose(rows.met > 0, rows.best, fit.best)
