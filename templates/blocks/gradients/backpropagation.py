"""The exact gradient."""

import torch
from torch import Tensor

from advgen.templates.blocks.core.tensors import HUGE, unit
from advgen.templates.blocks.problem import Problem
from advgen.templates.blocks.rows import Outcome, Rows


def backprop(problem: Problem, rows: Rows, delta: Tensor) -> Outcome:
    return problem.measure(rows, delta, differentiate)


def differentiate(problem: Problem, rows: Rows) -> Outcome:
    with torch.enable_grad():
        rows.delta = rows.delta.detach().requires_grad_()
        outcome = problem.objective(problem, rows, problem.space.render(rows.x, rows.delta))
        gradient = torch.autograd.grad(outcome.loss.sum(), rows.delta)[0].nan_to_num(0, HUGE, -HUGE)
    return Outcome(loss=outcome.loss.detach(), met=outcome.met, gradient=gradient)


def balanced_backprop(problem: Problem, rows: Rows, delta: Tensor) -> Outcome:
    """Each image's gradient has length one, so that no image outvotes the others."""

    def normalised(problem: Problem, rows: Rows) -> Outcome:
        outcome = differentiate(problem, rows)
        outcome.gradient = unit(outcome.gradient)
        return outcome

    return problem.measure(rows, delta, normalised)
