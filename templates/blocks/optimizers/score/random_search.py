"""Random search, and the interface of the proposals that it tries."""

import math
from collections.abc import Iterator
from typing import Protocol

import torch
from torch import Tensor

from advgen.templates.blocks.gradients.priors import surrogate_gradient, surrogate_problems
from advgen.templates.blocks.model import Network
from advgen.templates.blocks.problem import Problem
from advgen.templates.blocks.rows import Rows, choose


class Proposal(Protocol):
    """Admissible candidates for a random search."""

    def first(self, problem: Problem, rows: Rows) -> Tensor:
        """The starting point."""

    def mutate(self, problem: Problem, rows: Rows, progress: float) -> Tensor:
        """A variation of `rows.delta`."""


def random_search(
    problem: Problem, rows: Rows, *, proposal: Proposal, steps: int = 5000
) -> Iterator[None]:
    """Try a random variation, and keep it unless it raises the loss."""
    rows.delta = proposal.first(problem, rows)
    rows.loss = problem.evaluate(rows, rows.delta).loss.nan_to_num(math.inf)
    yield
    for progress in problem.model.schedule(steps):
        stale = rows.loss.isnan()  # a change of the ball has moved the point, so measure it again
        candidate = choose(stale, rows.delta, proposal.mutate(problem, rows, progress))
        loss = problem.evaluate(rows, candidate).loss.nan_to_num(math.inf)
        better = stale | (loss <= rows.loss)
        rows.delta, rows.loss = (
            choose(better, candidate, rows.delta),
            choose(better, loss, rows.loss),
        )
        yield


class Resumed:
    """Starts another proposal from the best point of an earlier optimiser."""

    def __init__(self, *, proposal: Proposal) -> None:
        self.proposal = proposal

    def first(self, problem: Problem, rows: Rows) -> Tensor:
        return problem.distance.project(rows.best, rows.ball)

    def mutate(self, problem: Problem, rows: Rows, progress: float) -> Tensor:
        # The coarsest variations would only undo what is there.
        return self.proposal.mutate(problem, rows, 0.1 + 0.9 * progress)


class Transferred:
    """Starts another proposal from an attack on the surrogate."""

    def __init__(self, *, proposal: Proposal, surrogate: Network = None) -> None:
        self.proposal, self.surrogate = proposal, surrogate

    def first(self, problem: Problem, rows: Rows) -> Tensor:
        twins, delta = surrogate_problems(problem, self.surrogate), torch.zeros_like(rows.low)
        for _ in range(10):
            gradient = surrogate_gradient(twins, rows, delta)
            step = 0.25 * rows.radius * problem.distance.steepest(gradient, delta, rows.ball)
            delta = problem.distance.project(delta + step, rows.ball)
        return delta

    def mutate(self, problem: Problem, rows: Rows, progress: float) -> Tensor:
        return self.proposal.mutate(problem, rows, progress)
