"""Estimators that need only scores: gradients from the losses of nearby points."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from advgen.templates.blocks.problem import Problem
from advgen.templates.blocks.random_search import random_signs
from advgen.templates.blocks.rows import Rows


def queries_left(problem: Problem) -> float:
    return getattr(problem.model, "left", lambda: math.inf)()


def probe_size(rows: Rows, probe: float) -> Tensor:
    """The share `probe` of each value's range, whatever the units of the space."""
    return probe * (rows.high - rows.low).nan_to_num(posinf=1)


def measure_around(
    problem: Problem, rows: Rows, centre: Tensor, offsets: Tensor, judge: object = None
) -> Rows:
    """The outcomes at `offsets` (K, N, C, H, W) from a centre, within the box: K * N rows."""
    points = (centre + offsets).clamp_(rows.low, rows.high).flatten(0, 1)
    repeated = torch.arange(len(points), device=points.device) % len(centre)
    return problem.measure(rows if len(offsets) == 1 else rows[repeated], points, judge)


def central_differences(
    problem: Problem,
    rows: Rows,
    delta: Tensor,
    draw: Callable[[], Tensor],
    pairs: int,
    probe: float,
) -> Rows:
    """The mean of slope times direction, over directions whose values have a mean square of one."""
    outcome, size = problem.measure(rows, delta), probe_size(rows, probe)
    # However small the budget, leave a query to score the step that this gradient leads to.
    pairs = max(1, int(min(pairs, (queries_left(problem) - 1) / 2)))
    together = max(1, problem.model.batch_size // len(delta))
    gradient = torch.zeros_like(delta)
    for done in range(0, pairs, together):
        directions = torch.stack([draw() for _ in range(min(together, pairs - done))])
        ahead, behind = (
            measure_around(problem, rows, delta, directions * side).loss for side in (size, -size)
        )
        rises = (ahead - behind).nan_to_num(0, 0, 0).view(len(directions), -1, 1, 1, 1)
        gradient += (rises * directions).sum(0)
    outcome.gradient = gradient / (2 * pairs * size).clamp(min=1e-12) * (size > 0)
    return outcome


def gaussian_differences(
    problem: Problem, rows: Rows, delta: Tensor, *, pairs: int = 25, probe: float = 0.005
) -> Rows:
    """Natural evolution strategies: opposite pairs of Gaussian probes."""
    return central_differences(problem, rows, delta, lambda: torch.randn_like(delta), pairs, probe)


def sign_differences(
    problem: Problem, rows: Rows, delta: Tensor, *, pairs: int = 25, probe: float = 0.005
) -> Rows:
    """Simultaneous perturbation: each probe moves every value up or down."""
    return central_differences(
        problem, rows, delta, lambda: random_signs(delta, *delta.shape), pairs, probe
    )


def coordinate_differences(
    problem: Problem, rows: Rows, delta: Tensor, *, pairs: int = 25, probe: float = 0.005
) -> Rows:
    """Each probe moves one value, and none comes twice before all have come."""
    count = delta[0].numel()
    if not hasattr(rows, "coordinates"):
        frozen = (rows.high <= rows.low).flatten(1)
        rows.coordinates = (torch.rand_like(delta).flatten(1) + frozen).argsort(1)
        rows.movable = (count - frozen.sum(1, keepdim=True)).clamp(min=1)
        rows.turn = torch.zeros_like(rows.movable)

    def draw() -> Tensor:
        rows.turn = (rows.turn + 1) % rows.movable
        chosen = rows.coordinates.gather(1, rows.turn)
        return torch.zeros_like(delta).flatten(1).scatter_(1, chosen, count**0.5).view(delta.shape)

    return central_differences(problem, rows, delta, draw, min(pairs, count), probe / count**0.5)
