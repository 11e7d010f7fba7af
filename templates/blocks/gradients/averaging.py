"""Estimators that average another's gradients, over time or over random draws."""

import torch
from torch import Tensor

from advgen.templates.blocks.core.tensors import TINY
from advgen.templates.blocks.problem import Estimator, Problem
from advgen.templates.blocks.rows import Column, Outcome, Rows


class Momentum:
    """A running sum of gradients, each scaled to the same mean size."""

    def __init__(self, *, estimator: Estimator, decay: float = 1.0) -> None:
        self.estimator, self.decay = estimator, decay

    def __call__(self, problem: Problem, rows: Rows, delta: Tensor) -> Outcome:
        outcome = self.estimator(problem, rows, delta)
        outcome.gradient = self.velocity_after(rows, outcome.gradient)
        return outcome

    def velocity_after(self, rows: Rows, gradient: Tensor) -> Tensor:
        velocity = rows.state_of(self, lambda: Column(values=torch.zeros_like(gradient)))
        size = gradient.abs().mean((1, 2, 3), keepdim=True).clamp(min=TINY)
        velocity.values = gradient / size + self.decay * velocity.values
        return velocity.values


def averaged(
    problem: Problem, rows: Rows, delta: Tensor, *, estimator: Estimator, draws: int = 8
) -> Outcome:
    """The mean over several draws of a random model or view."""
    outcomes = [estimator(problem, rows, delta) for _ in range(draws)]
    means = {
        name: torch.stack([getattr(outcome, name) for outcome in outcomes]).mean(0)
        for name in ("loss", "met", "gradient")
    }
    return Outcome(**means, delta=delta)
