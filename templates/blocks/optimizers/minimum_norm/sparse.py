"""The smallest perturbation among those that leave most of an image alone."""

import math
from collections.abc import Iterator

import torch

from advgen.templates.blocks.constraints.norms import pooled
from advgen.templates.blocks.core.tensors import cosine_fade
from advgen.templates.blocks.optimizers.gradient.adam import zero_moments
from advgen.templates.blocks.problem import Estimator, Problem
from advgen.templates.blocks.rows import Column, Rows, per_row


def sigma_zero(
    problem: Problem,
    rows: Rows,
    *,
    estimator: Estimator,
    steps: int = 1000,
    rate: float = 1.0,
    count_width: float = 0.001,
    cutoff: float = 0.3,
) -> Iterator[None]:
    """Adam on the loss plus a smooth count, dropping changes below a cutoff that adapts."""
    rows.delta, moments = torch.zeros_like(rows.low), zero_moments(rows)
    least = rows.track(Column(values=torch.full_like(rows.radius, cutoff)))
    for progress in problem.model.schedule(steps):
        outcome = problem.evaluate(rows, rows.delta, estimator)
        met, squares = per_row(outcome.met > 0), pooled(problem, rows.delta.square())
        counting = (
            2 * count_width * rows.delta / (squares + count_width).square() / squares[0].numel()
        )
        gradient = outcome.gradient * ~met + counting
        gradient /= gradient.abs().amax((1, 2, 3), keepdim=True).clamp(min=1e-30)
        deviation, bias = moments.update(gradient, floor=1e-8)
        length = rate * cosine_fade(progress, 0.1)
        moved = rows.delta.addcdiv(moments.mean, deviation, value=-length / bias)
        moved = moved.clamp_(rows.low, rows.high)
        least.values = (least.values + 0.01 * length * (2 * met - 1)).clamp_(0, 1)
        channels = moved.numel() // squares.numel()
        rows.delta = moved * (pooled(problem, moved.square()) >= channels * least.values.square())
        yield
    problem.evaluate(rows, rows.delta)


def elastic_net(
    problem: Problem,
    rows: Rows,
    *,
    estimator: Estimator,
    steps: int = 100,
    rate: float = 0.01,
    shrinkage: float = 0.01,
    penalty: float = 1.0,
) -> Iterator[None]:
    """FISTA on the loss divided by the penalty, plus the squared L2 and the L1 norm."""
    rows.delta = torch.zeros_like(rows.low)
    ahead = rows.track(Column(values=rows.delta))
    for count, progress in enumerate(problem.model.schedule(steps)):
        outcome, fade = problem.evaluate(rows, ahead.values, estimator), math.sqrt(1 - progress)
        weight = per_row(penalty * rows.penalty_scale * torch.ones_like(rows.met))
        moved = ahead.values - rate * fade * (outcome.gradient / weight + 2 * ahead.values)
        moved = (moved.sign() * (moved.abs() - shrinkage * fade).relu()).clamp_(rows.low, rows.high)
        beyond = moved + count / (count + 3) * (moved - rows.delta) * (moved != 0)
        rows.delta, ahead.values = moved, beyond.clamp_(rows.low, rows.high)
        yield
    problem.evaluate(rows, rows.delta)
