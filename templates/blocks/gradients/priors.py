"""A surrogate as a prior: it says where to look, and only the victim's answers are queries."""

import copy

import torch
from torch import Tensor, nn

from advgen.templates.blocks.core.tensors import unit
from advgen.templates.blocks.gradients.backpropagation import backprop
from advgen.templates.blocks.gradients.finite_differences import central_differences
from advgen.templates.blocks.model import Model, Network
from advgen.templates.blocks.problem import Problem
from advgen.templates.blocks.rows import Outcome, Rows


def surrogate_problems(problem: Problem, surrogate: Network) -> list[Problem]:
    """The same problem for each surrogate, with no limit and a count of its own."""
    members = list(surrogate) if isinstance(surrogate, nn.ModuleList) else [surrogate]
    if not members or not all(map(callable, members)):
        raise ValueError(
            "this attack uses a surrogate as a prior: pass `surrogate=`, a module or an"
            " nn.ModuleList of several"
        )
    twins = [copy.copy(problem) for _ in members]
    for twin, member in zip(twins, members, strict=True):
        twin.model = Model(member, problem.x, reader=problem.model.reader)
    return twins


def surrogate_gradient(twins: list[Problem], rows: Rows, delta: Tensor) -> Tensor:
    """Of length one, with an equal say for each surrogate."""
    return unit(torch.stack([unit(backprop(t, rows, delta).gradient) for t in twins]).sum(0))


def guided_differences(
    problem: Problem,
    rows: Rows,
    delta: Tensor,
    *,
    surrogate: Network = None,
    pairs: int = 12,
    probe: float = 0.005,
    trust: float = 0.05,
) -> Outcome:
    """One probe along the surrogate's gradient, with the weight `trust`; the others at random."""
    prior = surrogate_gradient(surrogate_problems(problem, surrogate), rows, delta)
    waiting = [prior * (trust * delta[0].numel()) ** 0.5]

    def draw() -> Tensor:
        return waiting.pop() if waiting else torch.randn_like(delta)

    return central_differences(problem, rows, delta, draw, pairs, probe)
