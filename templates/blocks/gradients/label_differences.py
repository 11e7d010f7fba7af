"""A gradient for any optimiser, from a model that tells only labels."""

import torch
from torch import Tensor

from advgen.templates.blocks.core.tensors import euclidean, grid_noise, unit
from advgen.templates.blocks.gradients.finite_differences import probe_size
from advgen.templates.blocks.problem import Problem
from advgen.templates.blocks.rows import Outcome, Rows, Table, per_row, record

REACH_FACTOR = 1.08  # by which each probe moves the next one out or in


@record
class ProbeRange(Table):
    reach: Tensor
    worst: Tensor  # the highest loss seen


class LabelDifferences:
    """Points away from those noisy magnifications of `delta` that meet most of the goal.

    Near `delta` all labels may be the same, so the probes go as far out as it takes to differ.
    """

    def __init__(self, *, draws: int = 16) -> None:
        self.draws = draws

    def __call__(self, problem: Problem, rows: Rows, delta: Tensor) -> Outcome:
        outcome, length = problem.measure(rows, delta), euclidean(delta)
        farthest = euclidean(probe_size(rows, 1))
        state = rows.state_of(self, lambda: ProbeRange(reach=0.05 * farthest, worst=outcome.loss))
        reach = state.reach.maximum(length).minimum(farthest)
        draws = max(1, int(min(self.draws, problem.model.left() - 1)))
        weighted, drift, losses = torch.zeros_like(delta), torch.zeros_like(delta), []
        for count in range(draws):
            noise = unit(grid_noise(delta, max(4, max(delta.shape[2:]) >> count % 4)))
            point = (reach * (unit(delta) + noise)).clamp_(rows.low, rows.high)
            loss = problem.measure(rows, point).loss
            losses.append(per_row(loss.nan_to_num(0, 0, 0)))
            weighted.addcmul_(losses[-1], noise)
            drift += noise
            # Out while a probe gains nothing on the worst one seen; else back in.
            state.worst = state.worst.maximum(loss)
            factor = torch.where(per_row(loss >= state.worst), REACH_FACTOR, 1 / REACH_FACTOR)
            reach = (reach * factor).maximum(length).minimum(farthest)
        state.reach = reach
        outcome.gradient = (weighted - torch.stack(losses).mean(0) * drift) / draws
        return outcome
