"""Objectives: from perturbed images to the `loss` and the `met` of each."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from advgen.templates.blocks.losses import handicapped
from advgen.templates.blocks.problem import Objective, Problem
from advgen.templates.blocks.rows import Outcome, Rows


def weighted_loss(problem: Problem, rows: Rows, images: Tensor) -> Outcome:
    scores = problem.model(images, rows.index)
    loss = (rows.weight * problem.loss(scores, rows)).sum((1, 2))
    return Outcome(loss=loss, met=problem.criterion(scores.detach(), rows))


def penalised(
    problem: Problem,
    rows: Rows,
    images: Tensor,
    *,
    objective: Objective,
    penalty: float = 1.0,
    power: float = 1.0,
) -> Outcome:
    """Imperceptibility as a penalty."""
    outcome = objective(problem, rows, images)
    size = problem.distance.size(rows.delta, rows.ball)
    outcome.loss = outcome.loss + penalty * rows.penalty_scale * size**power
    return outcome


def safety_margin(
    problem: Problem, rows: Rows, images: Tensor, *, objective: Objective, clearance: float = 0.0
) -> Outcome:
    """The goal only counts as met where it holds by `clearance` in the scores."""
    strict = copy.copy(problem)
    strict.loss = lambda scores, rows: problem.loss(handicapped(scores, rows, clearance), rows)
    strict.criterion = lambda scores, rows: problem.criterion(
        handicapped(scores, rows, clearance), rows
    )
    return objective(strict, rows, images)


def activation_norms(
    problem: Problem, rows: Rows, images: Tensor, *, objective: Objective
) -> Outcome:
    """GD-UAP: the loss is the negative log of the product of all layers' activation norms."""
    logs: list[Tensor] = []

    def note(layer: nn.Module, inputs: Any, output: Tensor) -> None:
        if isinstance(layer, nn.Conv2d | nn.Linear):
            # A copy, because the next layer may work in place.
            values = output.to(torch.float32, copy=True).reshape(len(images), -1)
            logs.append((values.square().sum(1) + 1e-12).log() / 2)

    with nn.modules.module.register_module_forward_hook(note):
        outcome = objective(problem, rows, images)
    if not logs:
        raise ValueError("the activation objective found no convolution or linear layer")
    outcome.loss = -torch.stack(logs).sum(0)
    return outcome
