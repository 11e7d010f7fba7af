"""Optimisers for perturbations that leave most of an image alone."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from advgen.templates.blocks.distances import total, unit
from advgen.templates.blocks.minimum_norm import cosine_fade
from advgen.templates.blocks.planes import per_row
from advgen.templates.blocks.problem import Estimator, Problem
from advgen.templates.blocks.rows import Rows, choose
from advgen.templates.blocks.sparse_distances import among_largest


def pooled(problem: Problem, values: Tensor) -> Tensor:
    """The sum over each unit that the problem's L0 distance counts."""
    distance: Any = problem.distance
    return distance.pooled(values)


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
    rows.delta, rows.mean, rows.variance = (torch.zeros_like(rows.low) for _ in range(3))
    rows.cutoff = torch.full_like(rows.radius, cutoff)
    for count, progress in enumerate(problem.model.schedule(steps), 1):
        outcome = problem.evaluate(rows, rows.delta, estimator)
        met, squares = per_row(outcome.met > 0), pooled(problem, rows.delta.square())
        counting = (
            2 * count_width * rows.delta / (squares + count_width).square() / squares[0].numel()
        )
        gradient = outcome.gradient * ~met + counting
        gradient /= gradient.abs().amax((1, 2, 3), keepdim=True).clamp(min=1e-30)
        rows.mean.lerp_(gradient, 0.1)
        rows.variance.lerp_(gradient.square(), 0.001)
        spread = (rows.variance / (1 - 0.999**count)).sqrt_().add_(1e-8)
        length = rate * cosine_fade(progress, 0.1)
        moved = rows.delta.addcdiv(rows.mean, spread, value=-length / (1 - 0.9**count))
        moved = moved.clamp_(rows.low, rows.high)
        rows.cutoff = (rows.cutoff + 0.01 * length * (2 * met - 1)).clamp_(0, 1)
        channels = moved.numel() // squares.numel()
        rows.delta = moved * (pooled(problem, moved.square()) >= channels * rows.cutoff.square())
        yield
    problem.evaluate(rows, rows.delta)


def sparse_descend(
    problem: Problem, rows: Rows, *, estimator: Estimator, steps: int = 300, patience: int = 3
) -> Iterator[None]:
    """Sparse-PGD: dense values under a learned mask, which is drawn anew when it stops moving."""
    rows.dense = rows.low.lerp(rows.high, torch.rand_like(rows.low))
    rows.logits = torch.randn_like(pooled(problem, rows.dense))
    rows.mask, rows.idle = among_largest(rows.logits, rows.radius), torch.zeros_like(rows.met)
    length = 0.25 * math.sqrt(rows.logits[0].numel())
    for _ in problem.model.schedule(steps):
        gradient = problem.evaluate(rows, rows.dense * rows.mask, estimator).gradient
        soft = rows.logits.sigmoid()
        rows.logits -= length * unit(pooled(problem, gradient * rows.dense) * soft * (1 - soft))
        rows.dense = (rows.dense - 0.25 * gradient.sign()).clamp_(rows.low, rows.high)
        moved = total(among_largest(rows.logits, rows.radius) != rows.mask).flatten() > 0
        rows.idle = ~moved * (rows.idle % patience + 1)
        rows.logits = choose(rows.idle >= patience, torch.randn_like(soft), rows.logits)
        rows.mask = among_largest(rows.logits, rows.radius)
        yield
    problem.evaluate(rows, rows.dense * rows.mask)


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
    """FISTA on the loss, weighed by 1 / `rows.penalty`, plus the squared L2 and the L1 norm."""
    rows.penalty = getattr(rows, "penalty", torch.ones_like(rows.met))
    rows.delta = rows.ahead = torch.zeros_like(rows.low)
    for count, progress in enumerate(problem.model.schedule(steps)):
        gradient = problem.evaluate(rows, rows.ahead, estimator).gradient
        fade = math.sqrt(1 - progress)
        moved = rows.ahead - rate * fade * (
            gradient / per_row(penalty * rows.penalty) + 2 * rows.ahead
        )
        moved = (moved.sign() * (moved.abs() - shrinkage * fade).relu()).clamp_(rows.low, rows.high)
        ahead = moved + count / (count + 3) * (moved - rows.delta) * (moved != 0)
        rows.delta, rows.ahead = moved, ahead.clamp_(rows.low, rows.high)
        yield
    problem.evaluate(rows, rows.delta)
