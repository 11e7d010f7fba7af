"""The best point of each image so far. Every lane's points are judged on the true problem."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from advgen.templates.blocks.model import Model
from advgen.templates.blocks.optimizers.race.lanes import Lane, LaneResult
from advgen.templates.blocks.problem import Loss, Problem, Result
from advgen.templates.blocks.rows import Outcome, Rows, Table, record

LOWEST_MET = -10.0  # so that one alarm of a detector does not drown all other draws
NOTABLE_MET = 0.1  # of the criterion, in the mean over draws
NOTABLE_LOSS = 0.1  # of all that the loss has fallen so far
NOTABLE_SIZE = 0.02  # of a smallest change


@record
class RaceResult(Result):
    lane: Tensor  # which of LANES found the point, or -1
    after: Tensor  # the passes that all images had cost when this one was broken, or -1
    started: Tensor  # false if a search that starts from a success found none, at any size
    converged: Tensor  # false if images were still falling at the end


@record
class Points(Table):
    """A point for each of some images, with the verdict on it."""

    images: Tensor
    delta: Tensor
    met: Tensor  # the criterion and the loss are means over the draws
    loss: Tensor
    size: Tensor  # of a success if the smallest is sought, and else infinite
    is_settled: Tensor  # nothing is left to gain


class Standings:
    def __init__(
        self, first: Problem, loss: Loss, draws: int, is_graded: bool, in_pixels: bool
    ) -> None:
        """`first` is the problem with all constraints. Its model counts the passes of all lanes."""
        own = first.model
        self.model = Model(own.network, first.x, reader=own.reader, batch_size=own.batch_size)
        self.judge = replace(first, loss=loss, model=self.model)
        self.draws, self.is_graded, self.in_pixels = draws, is_graded, in_pixels
        self.is_minimal = math.isinf(self.judge.eps)
        rows = self.judge.load(torch.arange(len(first.x), device="cpu"))
        self.rows = replace(rows, ball=self.judge.ball_around(rows.x))
        zero = torch.zeros_like(rows.x if in_pixels else self.rows.low)
        loaded = int(self.model.passes.max())
        self.best = self.verdict(rows.index, rows.x.clone(), zero)
        self.verdict_cost = int(self.model.passes.max()) - loaded
        self.clean_loss = self.best.loss.clone()
        self.lane, self.after = torch.full_like(rows.index, -1), torch.full_like(rows.index, -1)
        self.started = self.best.met > 0
        # Where a lane that resumes begins: the best point, or a success that a constraint spoilt.
        self.start, self.is_spoilt = zero.clone(), torch.zeros_like(self.started)

    def verdict(self, index: Tensor, images: Tensor, delta: Tensor) -> Points:
        def of_images(problem: Problem, rows: Rows) -> Outcome:
            return problem.objective(problem, rows, rows.payload)

        rows = replace(self.rows[index], payload=images)
        outcomes = [self.judge.measure(rows, delta, of_images) for _ in range(self.draws)]
        met = torch.stack([each.met for each in outcomes]).clamp(min=LOWEST_MET)
        loss = torch.stack([each.loss for each in outcomes]).nan_to_num(math.inf)
        size = self.size_of(rows, delta).where(met.mean(0) > 0, math.inf)
        if self.is_minimal:
            is_settled = size == 0
        elif self.draws > 1 and not self.is_graded:  # the next draws have to succeed as well
            is_settled = (met > 0).all(0) & (loss.mean(0) + 3 * loss.std(0) <= 0)
        else:
            is_settled = met.amin(0) >= 1 if self.is_graded else met.amin(0) > 0
        met, loss = met.mean(0), loss.mean(0)
        return Points(
            images=images, delta=delta, met=met, loss=loss, size=size, is_settled=is_settled
        )

    def size_of(self, rows: Rows, delta: Tensor) -> Tensor:
        size = self.judge.distance.size(delta, rows.ball)
        return size if self.is_minimal else torch.full_like(size, math.inf)

    def open_images(self) -> Tensor:
        """Those that are likeliest to yield come first."""
        distance = -self.best.size if self.is_minimal else self.best.loss
        if self.draws > 1 and not (self.is_graded or self.is_minimal):
            distance = distance.abs()  # one that falls in nearly all draws has little left to give
        order = distance.argsort(stable=True)
        return order[~self.best.is_settled[order]]

    def enter(self, number: int, lane: Lane, index: Tensor, found: LaneResult) -> bool:
        """Book a lane's passes, keep its better points, and say whether it gained notably."""
        spent = self.model.passes.sum()
        if not lane.on_surrogate:
            self.model.queries += found.queries
            self.model.passes += found.passes
        old, new = self.best[index], self.judged(lane, index, found)
        is_tie = (new.met == old.met) & (new.loss <= old.loss)
        better = new.size < old.size if self.is_minimal else (new.met > old.met) | is_tie
        admitted = torch.ones_like(better)
        if lane.admits:
            admitted = lane.admits(self.rows.x[index], new.images)
        better &= admitted
        for name, column in self.best.columns().items():
            column[index[better]] = getattr(new, name)[better]
        self.lane[index[better]] = number
        broken = better & (new.met > 0) & (old.met <= 0)
        self.after[index[broken]] = spent + found.after[broken].relu() * (not lane.on_surrogate)
        self.started[index] |= (found.after >= 0) | broken
        spoilt = lane.is_relaxed & found.success & admitted & ~self.best.is_settled[index]
        self.start[index[better | spoilt]] = new.delta[better | spoilt]
        self.is_spoilt[index] |= spoilt
        return self.is_notable(old, self.best[index], self.clean_loss[index])

    def judged(self, lane: Lane, index: Tensor, found: LaneResult) -> Points:
        delta = found.adversarial - self.rows.x[index] if self.in_pixels else found.delta
        points = self.verdict(index, found.adversarial, delta)
        if lane.is_relaxed or lane.on_surrogate or self.draws > 1:
            return points
        # On the boundary, rounding may differ from one call to the next. The lane's word stands, so
        # that whoever verifies the result learns of the success and can make it firm.
        doubted = found.success & (points.met <= 0)
        points.met = found.met.where(doubted, points.met)
        points.size = self.size_of(self.rows[index], delta).where(doubted, points.size)
        points.is_settled |= doubted & (not self.is_minimal and not self.is_graded)
        return points

    def is_notable(self, old: Points, new: Points, clean_loss: Tensor) -> bool:
        if self.is_minimal:
            shrunk = (1 - new.size / old.size).nan_to_num(0)
            return bool(shrunk.mean() > NOTABLE_SIZE)
        if self.is_graded:
            return bool((new.met - old.met).mean() > NOTABLE_MET / 2)
        fell = ((old.loss > 0) & (new.loss < 0)) | (new.met - old.met > 5 * NOTABLE_MET)
        added, before = (
            each.nan_to_num(0, 0, 0) for each in (old.loss - new.loss, clean_loss - old.loss)
        )
        return bool(fell.any() or added.sum() > NOTABLE_LOSS * before.relu().sum())

    def has_flat_loss(self) -> bool:
        """Whether no lane has moved the loss of most open images, so that it guides no search."""
        index = self.open_images()
        is_flat = (self.best.loss[index] >= self.clean_loss[index]) & (self.best.met[index] <= 0)
        return bool(is_flat.float().mean() > 0.5)
