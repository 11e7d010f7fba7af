"""Shared scope: one perturbation, fitted on images that are streamed in minibatches."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import field, fields, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from advgen.templates.blocks.model import BudgetSpent
from advgen.templates.blocks.problem import Judge, Optimizer, Problem, Space, joined
from advgen.templates.blocks.rows import Goal, Outcome, Rows, record
from advgen.templates.blocks.scopes.feeds import Feed, WholeSet

PREDICTION_CACHE_PIXELS = 2**24


@record
class SharedResult:
    delta: Tensor
    success: Tensor  # on each image that it was fitted on
    queries: Tensor
    passes: Tensor
    space: Space
    x: Any

    def apply(self, x: Tensor) -> Tensor:
        """Perturb any images, on their own device."""
        return self.space.render(x.float(), self.delta.to(x.device).expand(len(x), -1, -1, -1))

    @property
    def adversarial(self) -> Tensor:
        return self.apply(self.x[:])


@record
class SharedProblem(Problem):
    """One row, whose loss is the mean over the images that the feed shows it."""

    feed: Feed
    fooling_rate: float = 0.8
    predictions: dict[int, Tensor] = field(default_factory=dict, init=False)

    def predict(self, rows: Rows) -> Tensor:
        """Remembered up to a fixed size: epochs get cheaper, and memory stays flat."""
        indices = rows.index.tolist()
        if all(index in self.predictions for index in indices):
            return torch.stack([self.predictions[index] for index in indices]).long()
        labels = super().predict(rows)
        if (len(self.predictions) + len(indices)) * labels[0].numel() <= PREDICTION_CACHE_PIXELS:
            self.predictions.update(zip(indices, labels.short(), strict=True))
        return labels

    def measure_images(self, row: Rows, images: Rows, judge: Judge | None = None) -> Outcome:
        """The outcome of one row on each of some images."""
        repeated = row.map(lambda column: column.expand(len(images.x), *column.shape[1:]))
        goal = {each.name: getattr(images, each.name) for each in fields(Goal)}
        rows = replace(repeated, x=images.x, index=images.index, **goal)
        return joined(self.model.in_chunks(partial(judge, self) if judge else self.judge, rows))

    def measure(self, rows: Rows, delta: Tensor, judge: Judge | None = None) -> Outcome:
        rows = replace(rows, delta=delta)
        means = [self.mean_outcome(rows[row : row + 1], judge) for row in range(len(delta))]
        outcome = Outcome(
            **{name: torch.stack([each[name] for each in means]) for name in means[0]}
        )
        outcome.met, outcome.delta = outcome.met - self.fooling_rate + 1e-6, delta
        return outcome

    def mean_outcome(self, row: Rows, judge: Judge | None) -> dict[str, Tensor]:
        sums: dict[str, Tensor] = {}
        count = 0
        for images in self.feed.batches(self):
            more = self.sum_outcome(row, images, judge)
            sums = {name: column + sums.get(name, 0) for name, column in more.items()}
            count += len(images.index)
        return {name: column / count for name, column in sums.items()}

    def sum_outcome(self, row: Rows, images: Rows, judge: Judge | None) -> dict[str, Tensor]:
        outcome = self.measure_images(row, images, judge)
        outcome.met = (outcome.met > 0).float()
        return {name: column.sum(0) for name, column in outcome.columns().items()}

    def book(self, passes: int) -> None:
        self.model.queries += passes
        self.model.passes += passes

    def solve(self, optimizer: Optimizer) -> Any:
        def fed(problem: Problem, rows: Rows) -> Iterator[None]:
            for _ in optimizer(problem, rows):
                self.feed.advance(self)
                yield

        row = Rows(ball=self.ball_around(self.x[:1].to(self.model.like.device).float()))
        # Book two passes for each image's target and final score, so that a limit leaves them.
        self.book(2)
        row.delta = self.search(row, fed).delta
        self.book(-2)
        success = torch.zeros_like(self.model.queries, dtype=torch.bool)
        with suppress(BudgetSpent):
            for images in WholeSet().batches(self):
                success[images.index] = self.measure_images(row, images).met > 0
        return SharedResult(
            delta=row.delta,
            success=success.cpu(),
            queries=self.model.queries.cpu(),
            passes=self.model.passes.cpu(),
            space=self.space,
            x=self.x,
        )
