"""Random search, and the proposals of the Square attack."""

import bisect
import math
from collections.abc import Iterator
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from advgen.templates.blocks.losses import log_odds, margin
from advgen.templates.blocks.problem import Optimizer, Problem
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
        stale = rows.loss.isnan()  # `follow_radius` has moved the point, so measure it again
        candidate = choose(stale, rows.delta, proposal.mutate(problem, rows, progress))
        loss = problem.evaluate(rows, candidate).loss.nan_to_num(math.inf)
        better = stale | (loss <= rows.loss)
        rows.delta, rows.loss = (
            choose(better, candidate, rows.delta),
            choose(better, loss, rows.loss),
        )
        yield


def follow_radius(problem: Problem, rows: Rows, *, optimizer: Optimizer) -> Iterator[None]:
    """Find the smallest ball in one run of a bounded optimiser, which so keeps what it has learnt.

    The ball grows until the goal is met, and then stays a share `rows.cut` below the smallest
    success. That share doubles at a quick success and halves after a long wait.
    """
    if not hasattr(rows, "smallest"):
        problem.evaluate(rows, torch.zeros_like(rows.low))
        yield
    size, rows.delta = problem.distance.size, rows.best
    rows.widest = size(torch.maximum(rows.high, -rows.low), rows)
    rows.cut, rows.waited = torch.full_like(rows.met, 0.02), torch.zeros_like(rows.met)
    rows.record = rows.smallest
    radius = (0.98 * rows.record).where(rows.record.isfinite(), 0.03 * rows.widest)
    rows.radius = radius.view(-1, 1, 1, 1)
    started = before = problem.model.passes.max()
    for _ in optimizer(problem, rows):
        now, old = problem.model.passes.max(), rows.radius.flatten()
        rows.waited, before = rows.waited + now - before, now
        found, hit = rows.smallest.isfinite(), rows.smallest < rows.record
        tired = rows.waited > 4 + (now - started) / 8
        faster = (rows.cut * (1 + (rows.waited < 4))).clamp(max=0.3)
        rows.cut = faster.where(hit, (rows.cut / (1 + tired * found)).clamp(min=0.002))
        radius = (rows.smallest * (1 - rows.cut)).where(
            found, (old * (1 + tired)).minimum(rows.widest)
        )
        rows.record, rows.waited = rows.smallest, rows.waited * ~(hit | tired)
        rows.radius, moved = radius.view(-1, 1, 1, 1), radius != old
        scaled = rows.delta * (radius / old).nan_to_num(1, 1).view(-1, 1, 1, 1)
        # A count of changed values ignores scale, so there scaling would only weaken the point.
        scaled = choose(size(scaled, rows) == size(rows.delta, rows), rows.delta, scaled)
        rows.delta = choose(moved, problem.distance.project(scaled, rows), rows.delta)
        rows.loss = getattr(rows, "loss", rows.met).masked_fill(moved, math.nan)
        yield


def soft_margin(scores: Tensor, rows: Rows) -> Tensor:
    """The margin to leave a label, and cross-entropy to reach one, squashed into (-1, 0).

    A margin is a poor guide to a target: it rewards pushing down one rival while the next rises.
    Squashing keeps the order for one label; among many, it favours those that are about to flip.
    """
    lead = margin(scores, rows).where(rows.sign > 0, log_odds(scores, rows))
    return -1 / (1 + functional.softplus(lead))


class Resumed:
    """Starts another proposal from the best point of an earlier optimiser."""

    def __init__(self, *, proposal: Proposal) -> None:
        self.proposal = proposal

    def first(self, problem: Problem, rows: Rows) -> Tensor:
        return problem.distance.project(rows.best, rows)

    def mutate(self, problem: Problem, rows: Rows, progress: float) -> Tensor:
        # The coarsest variations would only undo what is there.
        return self.proposal.mutate(problem, rows, 0.1 + 0.9 * progress)


def random_signs(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape).bernoulli_().mul_(2).sub_(1)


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
        return problem.distance.project(start.addcmul(bumps, radii * rows.radius / size), rows)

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
