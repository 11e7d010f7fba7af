"""A lane is one whole attack: a problem with its optimiser, run on some images within a budget."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from advgen.templates.blocks.model import LimitedModel, Model
from advgen.templates.blocks.optimizers.combinators import until_spent
from advgen.templates.blocks.optimizers.multistart.rounds import PooledModel
from advgen.templates.blocks.problem import Optimizer, Problem, Result
from advgen.templates.blocks.rows import Outcome, Rows, record
from advgen.templates.blocks.spaces.perceptual import window_means


@record
class LaneResult(Result):
    met: Tensor  # the lane's own criterion
    after: Tensor  # the passes that the lane had spent when the goal was first met, or -1


@record
class Lane:
    problem: Problem
    optimizer: Optimizer
    weaker_by: int = 0  # steps down from the adversary's knowledge: gradients, scores, labels
    is_relaxed: bool = False  # its problem lacks a constraint, so its successes prove nothing
    resumes: bool = False  # it starts from the best point of the other lanes
    on_surrogate: bool = False  # it costs no pass through the victim
    admits: Callable[[Tensor, Tensor], Tensor] | None = None  # a bound that its problem lacks

    @property
    def is_pooled(self) -> bool:
        return isinstance(self.problem.model, PooledModel)

    def rationed_model(self, images: int, budget: float) -> Model:
        """With counters of its own, and `budget` passes for each of so many images."""
        own, x = self.problem.model, self.problem.x
        if own.network is None:
            raise ValueError("this attack also uses a surrogate: pass `surrogate=`")
        if self.is_pooled:
            model = PooledModel(own.network, x, reader=own.reader, batch_size=own.batch_size)
            model.pool = budget * images
            return model
        if math.isinf(budget):
            return Model(own.network, x, reader=own.reader, batch_size=own.batch_size)
        return LimitedModel(
            own.network, x, reader=own.reader, batch_size=own.batch_size, passes=budget
        )

    def run(self, index: Tensor, budget: float, start: Tensor) -> LaneResult:
        model = self.rationed_model(len(index), budget)
        after = torch.full_like(model.passes, -1)

        def noting(problem: Problem, rows: Rows, outcome: Outcome) -> None:
            is_first = (outcome.met > 0) & (after[rows.index] < 0)
            after[rows.index] = torch.where(is_first, model.passes.sum(), after[rows.index])
            self.problem.keeper(problem, rows, outcome)

        def search(problem: Problem, rows: Rows) -> Iterator[None]:
            if self.resumes and start.shape == rows.low.shape:
                rows.delta = problem.distance.project(start, rows.ball)
                problem.evaluate(rows, rows.delta)
            yield from self.optimizer(problem, rows)

        problem = replace(self.problem, model=model, keeper=noting)
        rows = problem.load(index.cpu())
        x, rows = rows.x, replace(rows, ball=problem.ball_around(rows.x))
        found = problem.search(rows, lambda *both: until_spent(*both, optimizer=search))
        self.problem.model.batch_size = model.batch_size  # as far as it had to shrink
        return LaneResult(
            adversarial=problem.space.render(x, found.delta),
            delta=found.delta,
            success=found.met > 0,
            met=found.met,
            after=after[index],
            queries=model.queries,  # for all images, as are the passes
            passes=model.passes,
        )


def share_findings(lanes: Sequence[Lane]) -> None:
    """What a reader learns about the network from all images, a few may not show to another."""
    findings: dict[Any, Any] = {}
    for lane in lanes:
        reader = lane.problem.model.reader
        while inner := getattr(reader, "keywords", vars(reader)).get("reader"):
            reader = inner
        if hasattr(reader, "findings"):
            reader.findings = findings


def within_ssim(x: Tensor, images: Tensor, *, eps: float) -> Tensor:
    """Whether 1 - SSIM is at most eps, with some room for rounding."""
    before, after = window_means(x), window_means(images)
    variances = window_means(x * x + images * images) - before.square() - after.square()
    covariance = window_means(x * images) - before * after
    light = (2 * before * after + 0.01**2) / (before.square() + after.square() + 0.01**2)
    structure = (2 * covariance + 0.03**2) / (variances + 0.03**2)
    return 1 - (light * structure).mean((1, 2, 3)) <= 0.999 * eps - 1e-5
