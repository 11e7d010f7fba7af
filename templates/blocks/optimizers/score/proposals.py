"""Proposals for a random search, besides those of the Square attack."""

import bisect
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from advgen.templates.blocks.core.cosines import CosineBasis
from advgen.templates.blocks.core.tensors import among_largest, random_signs
from advgen.templates.blocks.optimizers.score.square import random_window, square_side
from advgen.templates.blocks.problem import Problem
from advgen.templates.blocks.rows import UNSET, Rows, Table, choose, record


def full_step(problem: Problem, rows: Rows, direction: Tensor, start: Tensor) -> Tensor:
    """A step of one radius in a direction, as the distance sees it, but within the box's size."""
    step = rows.radius * problem.distance.steepest(-direction, start, rows.ball)
    return step.nan_to_num(0).clamp(rows.low - rows.high, rows.high - rows.low)


class WindowSteps:
    """Steps of all sizes in ever smaller windows. It asks nothing of the distance or the space."""

    def __init__(self, *, coverage: float = 0.3) -> None:
        self.coverage = coverage

    def first(self, problem: Problem, rows: Rows) -> Tensor:
        zero = torch.zeros_like(rows.low)
        step = full_step(problem, rows, torch.randn_like(zero), zero)
        return problem.distance.project(
            step * (1.5 * torch.rand_like(step)).clamp(max=1), rows.ball
        )

    def mutate(self, problem: Problem, rows: Rows, progress: float) -> Tensor:
        delta = rows.delta
        if delta[0].numel() <= 16:
            # So few values can be searched everywhere, which a rugged loss calls for.
            if torch.rand((), device="cpu") < 0.8 * (1 - progress):
                return self.first(problem, rows)
            direction = torch.randn_like(delta)
            step = full_step(problem, rows, direction, delta) * torch.rand_like(delta)
        else:
            window = random_window(rows, square_side(delta, self.coverage, progress))
            colour = torch.randn_like(delta[:, :, :1, 0]).expand_as(window)
            direction = torch.zeros_like(delta).flatten(2).scatter_(2, window, colour)
            step = full_step(problem, rows, direction.view(delta.shape), delta)
        length = 2 * 0.03 ** torch.rand_like(rows.radius)
        return problem.distance.project(delta.addcmul(length, step), rows.ball)


@record
class WaveTrial(Table):
    number: Tensor  # trial 2k goes along wave k, and trial 2k + 1 against it
    point: Tensor = UNSET


class WaveSteps:
    """A step along each cosine wave in turn, and where that fails, the opposite step."""

    def __init__(self, *, step: float = 0.25) -> None:
        self.step = step
        self.basis: CosineBasis | None = None

    def first(self, problem: Problem, rows: Rows) -> Tensor:
        return torch.zeros_like(rows.low)

    def mutate(self, problem: Problem, rows: Rows, progress: float) -> Tensor:
        self.basis = self.basis or CosineBasis(rows.low)
        trial = rows.state_of(self, lambda: WaveTrial(number=torch.zeros_like(rows.slot)))
        if trial.point is not UNSET:
            kept = (rows.delta == trial.point).flatten(1).all(1)
            trial.number = trial.number + 1 + (kept & (trial.number % 2 == 0))
        wave = self.basis.waves(trial.number // 2)
        step = full_step(problem, rows, choose(trial.number % 2 == 0, wave, -wave), rows.delta)
        trial.point = problem.distance.project(rows.delta + self.step * step, rows.ball)
        return trial.point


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


class ScatteredPoints:
    """For three parameters: the ball's corners, edges and faces; then anywhere or near the best."""

    waiting: Sequence[tuple[int, ...]] = ()

    def first(self, problem: Problem, rows: Rows) -> Tensor:
        grid = itertools.product((-1, 0, 1), repeat=3)
        self.waiting = sorted(filter(any, grid), key=lambda point: -point.count(0))
        return torch.zeros_like(rows.low)

    def mutate(self, problem: Problem, rows: Rows, progress: float) -> Tensor:
        if self.waiting:
            point = rows.low.new_tensor(self.waiting[-1]).view(3, 1, 1)
            self.waiting = self.waiting[:-1]
            return problem.distance.project(rows.radius * point, rows.ball)
        anywhere = rows.radius * torch.empty_like(rows.low).uniform_(-1.4, 1.4)
        nearby = rows.delta + rows.radius * 0.3 * (1.1 - progress) * torch.randn_like(rows.low)
        is_local = torch.rand_like(rows.met) < 0.6 * progress
        return problem.distance.project(choose(is_local, nearby, anywhere), rows.ball)
