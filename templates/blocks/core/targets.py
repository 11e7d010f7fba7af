"""Targets and their parts that serve several tasks. A target gives each image its `Goal`."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from advgen.templates.blocks.problem import Problem
from advgen.templates.blocks.rows import Goal, Rows


def among(labels: Tensor, classes: Sequence[int]) -> Tensor:
    return torch.isin(labels, labels.new_tensor(classes))


def normalised_weights(weight: Tensor) -> Tensor:
    """Weights that add up to one in each image, or to zero where there are none."""
    return weight / weight.sum((1, 2), keepdim=True).clamp(min=1e-12)


def given_or_predicted(problem: Problem, rows: Rows) -> Tensor:
    """The true labels; without any, the clean prediction."""
    y: Tensor = problem.predict(rows) if problem.y is None else problem.y[rows.index.cpu()]
    return y.to(rows.index)


def towards(labels: Tensor, weight: Tensor) -> Goal:
    return Goal(labels=labels, sign=-weight.new_ones(len(labels), 1, 1), weight=weight)


def chosen_classes(problem: Problem, rows: Rows, target: int | Sequence[int] | Tensor) -> Tensor:
    """The labels (N, 1, 1) for a target that is one class, or a class for each image."""
    classes = torch.as_tensor(target, device=rows.x.device).long().flatten()
    if len(classes) not in (1, len(problem.x)):
        raise ValueError(f"the target has {len(classes)} classes for {len(problem.x)} images")
    return classes.expand(len(problem.x))[rows.index].view(-1, 1, 1)


def prediction_for(problem: Problem, rows: Rows, *, image: int) -> Goal:
    """Towards what the model predicts for one of the images."""
    chosen = Rows(x=problem.x[image : image + 1].to(rows.x), index=rows.index.new_tensor([image]))
    labels = problem.predict(chosen).expand(len(rows.x), -1, -1)
    return replace(towards(labels, normalised_weights(torch.ones_like(labels))), is_fixed=True)


def least_likely(problem: Problem, rows: Rows) -> Goal:
    """Towards the class that scores lowest on the clean image, or on each of its pixels."""
    labels = problem.model.read(rows, lambda scores: scores.argmin(1))
    return towards(labels, normalised_weights(torch.ones_like(labels)))
