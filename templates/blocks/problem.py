"""The optimisation problem, the interfaces of its parts, and the one loop that solves it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from advgen.templates.blocks.model import Model, plain_number
from advgen.templates.blocks.rows import Ball, Goal, Outcome, Rows, Table, record


class Space(Protocol):
    """What a perturbation is, and how it changes an image. Zero changes nothing."""

    def bounds(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The least and the greatest perturbation of each image, which also give its shape."""

    def render(self, x: Tensor, delta: Tensor) -> Tensor:
        """The perturbed images."""


class Distance(Protocol):
    """The size of a perturbation, and the geometry of its ball."""

    def size(self, delta: Tensor, ball: Ball) -> Tensor:
        """One number for each row."""

    def project(self, delta: Tensor, ball: Ball) -> Tensor:
        """The nearest point of the ball."""

    def steepest(self, gradient: Tensor, delta: Tensor, ball: Ball) -> Tensor:
        """The step of size one from `delta` that lowers the loss most."""


Loss = Callable[[Tensor, Rows], Tensor]
Target = Callable[["Problem", Rows], Goal]
Objective = Callable[["Problem", Rows, Tensor], Outcome]
Judge = Callable[["Problem", Rows], Outcome]
Estimator = Callable[["Problem", Rows, Tensor], Outcome]
Tracker = Callable[["Problem", Rows, Outcome], None]
Start = Callable[["Problem", Rows], Tensor]
Optimizer = Callable[["Problem", Rows], Iterator[None]]


@record
class Result(Table):
    """What an attack found for each image, and what that cost."""

    adversarial: Tensor
    delta: Tensor
    success: Tensor
    queries: Tensor  # forward passes
    passes: Tensor  # forward and backward passes


@record
class Problem:
    """Individual scope: each image gets a perturbation of its own."""

    x: Any
    y: Any
    eps: float = math.inf
    target: Target
    objective: Objective
    loss: Loss
    criterion: Loss  # above 0 the goal is met; at 1 nothing is left to gain
    space: Space
    distance: Distance
    keeper: Tracker
    model: Model

    def __post_init__(self) -> None:
        self.eps = plain_number("eps", self.eps)

    def load(self, index: Tensor) -> Rows:
        """Some images, on the model's device, with their goals."""
        x = self.x[index].to(self.model.like.device, torch.float32)
        if x.ndim != 4 or not 0 <= x.min() <= x.max() <= 1:
            raise ValueError("x must be NCHW in [0, 1]: divide by 255, and normalise in the model")
        rows = Rows(x=x, index=index.to(x.device))
        return replace(rows, **vars(self.target(self, rows)))

    def ball_around(self, x: Tensor) -> Ball:
        low, high = self.space.bounds(x)
        return Ball(radius=low.new_full((len(low), 1, 1, 1), self.eps), low=low, high=high)

    def predict(self, rows: Rows) -> Tensor:
        return self.model.read(rows, lambda scores: scores.max(1).indices)

    def judge(self, rows: Rows) -> Outcome:
        return self.objective(self, rows, self.space.render(rows.x, rows.delta))

    def measure(self, rows: Rows, delta: Tensor, judge: Judge | None = None) -> Outcome:
        """The outcome of any perturbation. The judge gets as many rows as fit in memory."""
        work = partial(judge, self) if judge else self.judge
        outcome = joined(self.model.in_chunks(work, replace(rows, delta=delta)))
        outcome.delta = delta
        return outcome

    def evaluate(self, rows: Rows, delta: Tensor, estimator: Estimator | None = None) -> Outcome:
        """Measure an admissible perturbation, and keep it where it is the best so far."""
        outcome = estimator(self, rows, delta) if estimator else self.measure(rows, delta)
        self.keeper(self, rows, outcome)
        return outcome

    def search(self, rows: Rows, optimizer: Optimizer) -> Outcome:
        """Each row's best `delta`, with its `met`. Finished rows are dropped between two steps."""
        rows.ball = replace(rows.ball)  # dropping rows must not touch a ball that others hold
        rows.slot = torch.arange(len(rows.low), device=rows.low.device)
        rows.best, rows.done = torch.zeros_like(rows.low), rows.slot < 0
        rows.met = rows.low.new_full(rows.slot.shape, -math.inf)
        rows.loss = rows.smallest = rows.lowest = -rows.met
        found = Outcome(delta=rows.best.clone(), met=rows.met.clone())
        for _ in optimizer(self, rows):
            if rows.done.any():
                if rows.done.all():
                    break
                found.delta[rows.slot], found.met[rows.slot] = rows.best, rows.met
                rows.keep_only((~rows.done).nonzero()[:, 0])
        found.delta[rows.slot], found.met[rows.slot] = rows.best, rows.met
        return found

    def solve(self, optimizer: Optimizer) -> Result:
        rows = self.load(torch.arange(len(self.x), device="cpu"))
        x, rows = rows.x, replace(rows, ball=self.ball_around(rows.x))
        found = self.search(rows, optimizer)
        result = Result(
            adversarial=self.space.render(x, found.delta),
            delta=found.delta,
            success=found.met > 0,
            queries=self.model.queries,
            passes=self.model.passes,
        )
        return result.map(lambda column: column.to(self.x.device))


def joined(parts: list[Outcome]) -> Outcome:
    if len(parts) == 1:
        return parts[0]
    columns = [part.columns() for part in parts]
    return Outcome(**{name: torch.cat([each[name] for each in columns]) for name in columns[0]})
