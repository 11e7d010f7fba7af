"""Where a search begins."""

import torch
from torch import Tensor

from advgen.templates.blocks.problem import Problem
from advgen.templates.blocks.rows import UNSET, Rows


def clean_start(problem: Problem, rows: Rows) -> Tensor:
    return torch.zeros_like(rows.low)


def random_start(problem: Problem, rows: Rows) -> Tensor:
    direction = problem.distance.steepest(torch.randn_like(rows.low), rows.best, rows.ball)
    return problem.distance.project(rows.radius * torch.rand_like(rows.low) * direction, rows.ball)


def warm_start(problem: Problem, rows: Rows) -> Tensor:
    """Where the last optimiser stopped; a random corner if there was none."""
    corner = rows.radius * problem.distance.steepest(
        torch.randn_like(rows.low), rows.best, rows.ball
    )
    return problem.distance.project(corner if rows.delta is UNSET else rows.delta, rows.ball)
