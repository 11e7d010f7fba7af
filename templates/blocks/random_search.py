"""Random search, and the proposals of the Square attack."""

import bisect
import math
from collections.abc import Iterator
from typing import Protocol

import torch
from torch import Tensor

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
        trial = problem.evaluate(rows, proposal.mutate(problem, rows, progress))
        better = trial.loss <= rows.loss
        rows.delta = choose(better, trial.delta, rows.delta)
        rows.loss = choose(better, trial.loss, rows.loss)
        yield


def random_signs(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape).bernoulli_().mul_(2).sub_(1)


def square_side(delta: Tensor, coverage: float, progress: float) -> int:
    """The side of a square whose area starts at `coverage` and is halved nine times."""
    halvings = bisect.bisect([0.001, 0.005, 0.02, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8], progress)
    side = round(math.sqrt(coverage / 2**halvings * delta[0, 0].numel()))
    return max(1, min(side, *delta.shape[2:]))


def random_window(delta: Tensor, side: int) -> Tensor:
    """For each row and channel, the flat pixel indices of one square: (N, C, side * side)."""
    count, channels, height, width = delta.shape
    span = torch.arange(side, device=delta.device)
    top = torch.randint(height - side + 1, (count, 1, 1), device=delta.device)
    left = torch.randint(width - side + 1, (count, 1, 1), device=delta.device)
    return (top * width + left + (span[:, None] * width + span).flatten()).expand(-1, channels, -1)


class Squares:
    """Vertical stripes, then squares of one colour, always at the full size of the Linf ball."""

    def __init__(self, *, coverage: float = 0.3) -> None:
        self.coverage = coverage

    def first(self, problem: Problem, rows: Rows) -> Tensor:
        count, channels, _, width = rows.low.shape
        stripes = rows.radius * random_signs(rows.low, count, channels, 1, width)
        return stripes.clamp(rows.low, rows.high)

    def mutate(self, problem: Problem, rows: Rows, progress: float) -> Tensor:
        window = random_window(rows.delta, square_side(rows.delta, self.coverage, progress))
        low, high, old = (t.flatten(2).gather(2, window) for t in (rows.low, rows.high, rows.delta))
        colour = rows.radius[..., 0] * random_signs(old, *old.shape[:2], 1)
        # A square that changes nothing would waste a query.
        unchanged = (colour.clamp(low, high) == old).flatten(1).all(1)
        new = choose(unchanged, -colour, colour).clamp(low, high)
        return rows.delta.flatten(2).scatter(2, window, new).view(rows.delta.shape)


def dipole(like: Tensor, side: int) -> Tensor:
    """A square of two bumps with opposite signs, side by side or one above the other."""
    span = torch.arange(side, device=like.device) + 0.5
    across = (span % (side / 2) - side / 4).abs()
    ring = torch.maximum(across[:, None], (span - side / 2).abs()).floor()
    bumps = (1 / (ring + 0.6) - 1 / (side / 2 + 1.6)) * torch.where(span < side / 2, 1, -1)[:, None]
    return bumps.T if torch.rand((), device="cpu") < 0.5 else bumps


class MovingMass:
    """A grid of bumps; then the mass of one square moves into a bump in another (L1 and L2)."""

    def __init__(self, *, coverage: float = 0.3, order: int = 2) -> None:
        self.coverage, self.order = coverage, order

    def mass(self, values: Tensor) -> Tensor:
        return values.abs().pow(self.order).sum(2, keepdim=True)

    def with_mass(self, values: Tensor, mass: Tensor | float) -> Tensor:
        return values * (mass / self.mass(values).clamp(min=1e-20)) ** (1 / self.order)

    def first(self, problem: Problem, rows: Rows) -> Tensor:
        count, channels, height, width = rows.low.shape
        side = max(1, min(height, width) // 5)
        signs = random_signs(rows.low, count, channels, -(-height // side), -(-width // side))
        grid = torch.kron(signs, dipole(signs, side).contiguous())[:, :, :height, :width]
        size = problem.distance.size(grid, rows).view(-1, 1, 1, 1)
        return problem.distance.project(2 * rows.radius * grid / size, rows)

    def mutate(self, problem: Problem, rows: Rows, progress: float) -> Tensor:
        side = square_side(rows.delta, self.coverage, progress)
        side = min(max(side, 3), *rows.delta.shape[2:])
        gaining, losing = random_window(rows.delta, side), random_window(rows.delta, side)
        old = rows.delta.flatten(2)
        rest = old.scatter(2, gaining, 0).scatter_(2, losing, 0)
        unused = rows.radius[..., 0] ** self.order - self.mass(old).sum(1, keepdim=True)
        freed = (self.mass(old) - self.mass(rest) + unused / old.shape[1]).relu()
        bump = dipole(old, side).flatten() * random_signs(old, *old.shape[:2], 1)
        shape = self.with_mass(bump, 1) + self.with_mass(old.gather(2, gaining), 1)
        # Under L1, too much mass followed by the projection makes the perturbation sparser.
        new = self.with_mass(shape, freed) * (3 if self.order == 1 else 1)
        return problem.distance.project(rest.scatter_(2, gaining, new).view(rows.delta.shape), rows)
