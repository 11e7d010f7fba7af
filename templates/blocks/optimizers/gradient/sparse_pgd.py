"""Descent under a bound on the number of changes."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from advgen.templates.blocks.constraints.norms import pooled
from advgen.templates.blocks.core.tensors import among_largest, total, unit
from advgen.templates.blocks.problem import Estimator, Problem
from advgen.templates.blocks.rows import Rows, Table, choose, record


@record
class MaskedValues(Table):
    values: Tensor  # for every place, whether or not the mask chooses it
    logits: Tensor  # the mask chooses the largest
    mask: Tensor
    idle: Tensor  # the steps since the mask last changed


def sparse_descend(
    problem: Problem, rows: Rows, *, estimator: Estimator, steps: int = 300, patience: int = 3
) -> Iterator[None]:
    """Sparse-PGD: values under a learned mask, which is drawn anew when it stops moving."""
    values = rows.low.lerp(rows.high, torch.rand_like(rows.low))
    logits = torch.randn_like(pooled(problem, values))
    mask, idle = among_largest(logits, rows.radius), torch.zeros_like(rows.met)
    state = rows.track(MaskedValues(values=values, logits=logits, mask=mask, idle=idle))
    length = 0.25 * math.sqrt(state.logits[0].numel())
    for _ in problem.model.schedule(steps):
        gradient = problem.evaluate(rows, state.values * state.mask, estimator).gradient
        soft = state.logits.sigmoid()
        state.logits -= length * unit(pooled(problem, gradient * state.values) * soft * (1 - soft))
        state.values = (state.values - 0.25 * gradient.sign()).clamp_(rows.low, rows.high)
        moved = total(among_largest(state.logits, rows.radius) != state.mask).flatten() > 0
        state.idle = ~moved * (state.idle % patience + 1)
        state.logits = choose(state.idle >= patience, torch.randn_like(soft), state.logits)
        state.mask = among_largest(state.logits, rows.radius)
        yield
    problem.evaluate(rows, state.values * state.mask)
