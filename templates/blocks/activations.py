"""An objective that needs neither data nor labels."""

from typing import Any

import torch
from torch import Tensor, nn

from advgen.templates.blocks.problem import Objective, Problem
from advgen.templates.blocks.rows import Rows


def overfired(problem: Problem, rows: Rows, images: Tensor, *, objective: Objective) -> Rows:
    """GD-UAP: the loss is the negative log of the product of all layers' activation norms."""
    logs: list[Tensor] = []

    def record(layer: nn.Module, inputs: Any, output: Tensor) -> None:
        if isinstance(layer, nn.Conv2d | nn.Linear):
            # A copy, because the next layer may work in place.
            values = output.to(torch.float32, copy=True).reshape(len(images), -1)
            logs.append((values.square().sum(1) + 1e-12).log() / 2)

    with nn.modules.module.register_module_forward_hook(record):
        outcome = objective(problem, rows, images)
    if not logs:
        raise ValueError("the activation objective found no convolution or linear layer")
    outcome.loss = -torch.stack(logs).sum(0)
    return outcome
