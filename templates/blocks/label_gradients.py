"""A gradient for any optimiser, from a model that tells only labels."""

import torch
from torch import Tensor

from advgen.templates.blocks.decisions import euclidean, grid_noise
from advgen.templates.blocks.differences import probe_size, queries_left
from advgen.templates.blocks.distances import unit
from advgen.templates.blocks.problem import Problem
from advgen.templates.blocks.rows import Rows


def label_differences(problem: Problem, rows: Rows, delta: Tensor, *, draws: int = 16) -> Rows:
    """Points away from those noisy magnifications of `delta` that meet most of the goal.

    Near `delta` all labels may be the same, so the probes go as far out as it takes to differ.
    """
    outcome, length = problem.measure(rows, delta), euclidean(delta)
    farthest = euclidean(probe_size(rows, 1))
    reach = getattr(rows, "probe_reach", 0.05 * farthest).maximum(length).minimum(farthest)
    draws = max(1, int(min(draws, queries_left(problem) - 1)))
    weighted, drift, losses = torch.zeros_like(delta), torch.zeros_like(delta), []
    for count in range(draws):
        noise = unit(grid_noise(delta, max(4, max(delta.shape[2:]) >> count % 4)))
        probe = problem.measure(rows, (reach * (unit(delta) + noise)).clamp_(rows.low, rows.high))
        losses.append(probe.loss.nan_to_num(0, 0, 0).view(-1, 1, 1, 1))
        weighted.addcmul_(losses[-1], noise)
        drift += noise
        # Out while a probe gains nothing on the worst one seen; else back in.
        rows.worst = getattr(rows, "worst", outcome.loss).maximum(probe.loss)
        is_flat = (probe.loss >= rows.worst).view(-1, 1, 1, 1)
        reach = (reach * torch.where(is_flat, 1.08, 1 / 1.08)).maximum(length).minimum(farthest)
    rows.probe_reach = reach
    outcome.gradient = (weighted - torch.stack(losses).mean(0) * drift) / draws
    return outcome
