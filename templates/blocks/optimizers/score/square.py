"""The proposals of the Square attack."""

import bisect
import math

import torch
from torch import Tensor

from advgen.templates.blocks.core.tensors import random_signs
from advgen.templates.blocks.problem import Problem
from advgen.templates.blocks.rows import Rows, choose


def square_side(delta: Tensor, coverage: float, progress: float) -> int:
    """The side of a square whose area starts at `coverage` and is halved nine times."""
    halvings = bisect.bisect([0.001, 0.005, 0.02, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8], progress)
    side = round(math.sqrt(coverage / 2**halvings * delta[0, 0].numel()))
    return max(1, min(side, *delta.shape[2:]))


def random_window(rows: Rows, side: int) -> Tensor:
    """For each row and channel, the flat pixel indices of one square: (N, C, side * side)."""
    count, channels, height, width = rows.low.shape
    span = torch.arange(side, device=rows.low.device)
    top = torch.randint(height - side + 1, (count, 16), device=span.device)
    corners = top * width + torch.randint_like(top, width - side + 1)
    # Of several squares take one whose middle can change, or a small mask would waste most queries.
    middles = corners + side // 2 * (width + 1)
    low, high = (bound[:, 0].flatten(1).gather(1, middles) for bound in (rows.low, rows.high))
    corner = corners.gather(1, (high > low).byte().argmax(1, keepdim=True))
    return (corner[:, None] + (span[:, None] * width + span).flatten()).expand(-1, channels, -1)


class Squares:
    """Vertical stripes, then squares of one colour, always at the full size of the Linf ball."""

    def __init__(self, *, coverage: float = 0.8) -> None:
        self.coverage = coverage

    def first(self, problem: Problem, rows: Rows) -> Tensor:
        count, channels, _, width = rows.low.shape
        stripes = rows.radius * random_signs(rows.low, count, channels, 1, width)
        return stripes.clamp(rows.low, rows.high)

    def mutate(self, problem: Problem, rows: Rows, progress: float) -> Tensor:
        window = random_window(rows, square_side(rows.delta, self.coverage, progress))
        low, high, old = (t.flatten(2).gather(2, window) for t in (rows.low, rows.high, rows.delta))
        colour = rows.radius[..., 0] * random_signs(old, *old.shape[:2], 1)
        # A square that changes nothing would waste a query.
        unchanged = (colour.clamp(low, high) == old).flatten(1).all(1)
        new = choose(unchanged, -colour, colour).clamp(low, high)
        return rows.delta.flatten(2).scatter(2, window, new).view(rows.delta.shape)


def bump(like: Tensor, side: int, order: int) -> Tensor:
    """A square with one peak, or with two of opposite signs. Under L1 the peaks are sharp."""
    span = torch.arange(side, device=like.device)

    def peak(row: int) -> Tensor:
        ring = torch.maximum((span[:, None] - row).abs(), (span - side // 2).abs())
        return (1.0 + ring) ** (-3 if order == 1 else -0.5)

    lot = torch.rand((), device="cpu")
    if side < 2 or lot < 0.7:
        return peak(side // 2)
    pair = peak(side // 4) - peak(3 * side // 4)
    return pair if lot < 0.85 else pair.T


class MovingMass:
    """A grid of bumps; then a bump is added in a square, and the projection takes its mass from
    everywhere else (L1 and L2)."""

    def __init__(self, *, coverage: float = 0.8, order: int = 2) -> None:
        self.coverage, self.order = coverage, order

    def added(
        self, problem: Problem, rows: Rows, start: Tensor, bumps: Tensor, radii: float
    ) -> Tensor:
        size = torch.linalg.vector_norm(bumps, self.order, (1, 2, 3), keepdim=True)
        return problem.distance.project(start.addcmul(bumps, radii * rows.radius / size), rows.ball)

    def first(self, problem: Problem, rows: Rows) -> Tensor:
        count, channels, height, width = rows.low.shape
        side = max(1, min(height, width) // 5)
        signs = random_signs(rows.low, count, channels, -(-height // side), -(-width // side))
        grid = torch.kron(signs, bump(signs, side, self.order).contiguous())[:, :, :height, :width]
        return self.added(problem, rows, torch.zeros_like(rows.low), grid, 4)

    def mutate(self, problem: Problem, rows: Rows, progress: float) -> Tensor:
        side = square_side(rows.delta, self.coverage, progress)
        signs = random_signs(rows.low, *rows.low.shape[:2], 1)
        bumps = torch.zeros_like(rows.low).flatten(2)
        bumps.scatter_(
            2, random_window(rows, side), signs * bump(signs, side, self.order).flatten()
        )
        radii = (0.6 if self.order == 1 else 0.35) * (1 - 0.7 * progress)
        return self.added(problem, rows, rows.delta, bumps.view(rows.low.shape), radii)
