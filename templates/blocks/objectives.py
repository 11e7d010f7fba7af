"""Objectives: from perturbed images to a `loss` and a `met` for each."""

import copy

from torch import Tensor

from advgen.templates.blocks.losses import handicapped
from advgen.templates.blocks.problem import Objective, Problem
from advgen.templates.blocks.rows import Rows


def specificity(problem: Problem, rows: Rows, images: Tensor) -> Rows:
    scores = problem.model(images, rows.index)
    loss = (rows.weight * problem.loss(scores, rows)).sum((1, 2))
    return Rows(loss=loss, met=problem.criterion(scores.detach(), rows))


def penalised(
    problem: Problem,
    rows: Rows,
    images: Tensor,
    *,
    objective: Objective,
    penalty: float = 1.0,
    power: float = 1.0,
) -> Rows:
    """Imperceptibility as a penalty. A search over its weight scales it by `rows.penalty`."""
    outcome = objective(problem, rows, images)
    size = problem.distance.size(rows.delta, rows)
    outcome.loss = outcome.loss + penalty * getattr(rows, "penalty", 1) * size**power
    return outcome


def safety_margin(
    problem: Problem, rows: Rows, images: Tensor, *, objective: Objective, clearance: float = 0.0
) -> Rows:
    """The goal only counts as met where it holds by `clearance` in the scores."""
    strict = copy.copy(problem)
    strict.loss = lambda scores, rows: problem.loss(handicapped(scores, rows, clearance), rows)
    strict.criterion = lambda scores, rows: problem.criterion(
        handicapped(scores, rows, clearance), rows
    )
    return objective(strict, rows, images)
