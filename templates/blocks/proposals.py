"""Proposals for a random search, besides those of the Square attack."""

import bisect

import torch
from torch import Tensor

from advgen.templates.blocks.cosines import CosineBasis
from advgen.templates.blocks.problem import Problem
from advgen.templates.blocks.random_search import random_signs, random_window, square_side
from advgen.templates.blocks.rows import Rows, choose
from advgen.templates.blocks.sparse_distances import among_largest


def stride_along(problem: Problem, rows: Rows, direction: Tensor, start: Tensor) -> Tensor:
    """A step of one radius in a direction, as the distance sees it, but within the box's size."""
    step = rows.radius * problem.distance.steepest(-direction, start, rows)
    return step.nan_to_num(0).clamp(rows.low - rows.high, rows.high - rows.low)


class Nudges:
    """Steps of all sizes in ever smaller windows. It asks nothing of the distance or the space."""

    def __init__(self, *, coverage: float = 0.3) -> None:
        self.coverage = coverage

    def first(self, problem: Problem, rows: Rows) -> Tensor:
        zero = torch.zeros_like(rows.low)
        step = stride_along(problem, rows, torch.randn_like(zero), zero)
        return problem.distance.project(step * (1.5 * torch.rand_like(step)).clamp(max=1), rows)

    def mutate(self, problem: Problem, rows: Rows, progress: float) -> Tensor:
        delta = rows.delta
        if delta[0].numel() <= 16:
            # So few values can be searched everywhere, which a rugged loss calls for.
            if torch.rand((), device="cpu") < 0.8 * (1 - progress):
                return self.first(problem, rows)
            direction = torch.randn_like(delta)
            step = stride_along(problem, rows, direction, delta) * torch.rand_like(delta)
        else:
            window = random_window(rows, square_side(delta, self.coverage, progress))
            colour = torch.randn_like(delta[:, :, :1, 0]).expand_as(window)
            direction = torch.zeros_like(delta).flatten(2).scatter_(2, window, colour)
            step = stride_along(problem, rows, direction.view(delta.shape), delta)
        length = 2 * 0.03 ** torch.rand_like(rows.radius)
        return problem.distance.project(delta.addcmul(length, step), rows)


class WaveSteps:
    """A step along each cosine wave in turn, and where that fails, the opposite step."""

    def __init__(self, *, step: float = 0.25) -> None:
        self.step = step
        self.basis: CosineBasis | None = None

    def first(self, problem: Problem, rows: Rows) -> Tensor:
        return torch.zeros_like(rows.low)

    def mutate(self, problem: Problem, rows: Rows, progress: float) -> Tensor:
        self.basis = self.basis or CosineBasis(rows.low)
        if hasattr(rows, "trial"):
            # Trial 2k goes along wave k, and trial 2k + 1 against it.
            kept = (rows.delta == rows.tried).flatten(1).all(1)
            rows.trial = rows.trial + 1 + (kept & (rows.trial % 2 == 0))
        else:
            rows.trial = torch.zeros_like(rows.slot)
        wave = self.basis.waves(rows.trial // 2)
        step = stride_along(problem, rows, choose(rows.trial % 2 == 0, wave, -wave), rows.delta)
        rows.tried = problem.distance.project(rows.delta + self.step * step, rows)
        return rows.tried


class ValueSwaps:
    """Sets values to the ends of their range, and moves ever fewer of them to other places."""

    def __init__(self, *, coverage: float = 0.3) -> None:
        self.coverage = coverage

    def units(self, marks: Tensor) -> Tensor:
        """Which of the units that the norm counts hold a mark."""
        return marks

    def swap(self, rows: Rows, old: Tensor, leaving: Tensor) -> Tensor:
        taken, movable = self.units(old != 0), self.units(rows.high > rows.low)
        lots = torch.rand_like(taken, dtype=old.dtype)
        kept = taken & among_largest(lots + taken, rows.radius.floor() - leaving)
        # The kept units come first, then any others that can change.
        chosen = among_largest(torch.rand_like(lots) + movable + 2 * kept, rows.radius)
        corner = rows.high.where(random_signs(old, *old.shape) > 0, rows.low)
        return old.where(kept, corner) * chosen

    def first(self, problem: Problem, rows: Rows) -> Tensor:
        return self.swap(rows, torch.zeros_like(rows.low), rows.radius)

    def mutate(self, problem: Problem, rows: Rows, progress: float) -> Tensor:
        stage = bisect.bisect([0.005, 0.02, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8], progress)
        share = self.coverage / (1, 2, 4, 5, 6, 8, 10, 12, 15)[stage]
        return self.swap(rows, rows.delta, (share * rows.radius).floor().clamp(min=1))


class PixelSwaps(ValueSwaps):
    def __init__(self, *, coverage: float = 0.3) -> None:
        self.coverage = coverage

    def units(self, marks: Tensor) -> Tensor:
        return marks.any(1, keepdim=True)
