"""Estimators add a `gradient` to an outcome; the chainable ones reshape another's."""

import torch
from torch import Tensor

from advgen.templates.blocks.problem import Estimator, Problem
from advgen.templates.blocks.rows import Rows


def differentiate(problem: Problem, rows: Rows) -> Rows:
    with torch.enable_grad():
        rows.delta = rows.delta.detach().requires_grad_()
        outcome = problem.judge(rows)
        (gradient,) = torch.autograd.grad(outcome.loss.sum(), rows.delta)
    return Rows(
        loss=outcome.loss.detach(), met=outcome.met, gradient=gradient.nan_to_num(0, 1e9, -1e9)
    )


def backprop(problem: Problem, rows: Rows, delta: Tensor) -> Rows:
    return problem.measure(rows, delta, lambda chunk: differentiate(problem, chunk))


def momentum(
    problem: Problem, rows: Rows, delta: Tensor, *, estimator: Estimator, decay: float = 1.0
) -> Rows:
    """A running sum of gradients, each scaled to the same mean size."""
    outcome = estimator(problem, rows, delta)
    size = outcome.gradient.abs().mean((1, 2, 3), keepdim=True).clamp(min=1e-37)
    rows.velocity = outcome.gradient / size + decay * getattr(rows, "velocity", 0)
    outcome.gradient = rows.velocity
    return outcome


def averaged(
    problem: Problem, rows: Rows, delta: Tensor, *, estimator: Estimator, draws: int = 8
) -> Rows:
    """The mean over several draws of a random model or view."""
    outcomes = [estimator(problem, rows, delta) for _ in range(draws)]
    means = {
        name: torch.stack([getattr(outcome, name) for outcome in outcomes]).mean(0)
        for name in ("loss", "met", "gradient")
    }
    return Rows(**means, delta=delta)
