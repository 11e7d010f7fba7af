"""Estimators that need only scores: gradients from the losses of nearby points."""

from collections.abc import Callable

import torch
from torch import Tensor

from advgen.templates.blocks.core.tensors import random_signs
from advgen.templates.blocks.problem import Judge, Problem
from advgen.templates.blocks.rows import Outcome, Rows, Table, record


def probe_size(rows: Rows, probe: float) -> Tensor:
    """The share `probe` of each value's range, whatever the units of the space."""
    return probe * (rows.high - rows.low).nan_to_num(posinf=1)


def measure_around(
    problem: Problem, rows: Rows, centre: Tensor, offsets: Tensor, judge: Judge | None = None
) -> Outcome:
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
) -> Outcome:
    """The mean of slope times direction, over directions whose values have a mean square of one."""
    outcome, size = problem.measure(rows, delta), probe_size(rows, probe)
    # However small the budget, leave a query to score the step that this gradient leads to.
    pairs = max(1, int(min(pairs, (problem.model.left() - 1) / 2)))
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
) -> Outcome:
    """Natural evolution strategies: opposite pairs of Gaussian probes."""
    return central_differences(problem, rows, delta, lambda: torch.randn_like(delta), pairs, probe)


def sign_differences(
    problem: Problem, rows: Rows, delta: Tensor, *, pairs: int = 25, probe: float = 0.005
) -> Outcome:
    """Simultaneous perturbation: each probe moves every value up or down."""
    return central_differences(
        problem, rows, delta, lambda: random_signs(delta, *delta.shape), pairs, probe
    )


@record
class CoordinateOrder(Table):
    coordinates: Tensor  # shuffled, with those that cannot change last
    movable: Tensor  # how many can change
    turn: Tensor


def shuffled_coordinates(rows: Rows) -> CoordinateOrder:
    frozen = (rows.high <= rows.low).flatten(1)
    coordinates = (torch.rand_like(rows.low).flatten(1) + frozen).argsort(1)
    movable = (~frozen).sum(1, keepdim=True).clamp(min=1)
    return CoordinateOrder(coordinates=coordinates, movable=movable, turn=0 * movable)


class CoordinateDifferences:
    """Each probe moves one value, and none comes twice before all have come."""

    def __init__(self, *, pairs: int = 25, probe: float = 0.005) -> None:
        self.pairs, self.probe = pairs, probe

    def __call__(self, problem: Problem, rows: Rows, delta: Tensor) -> Outcome:
        order, count = rows.state_of(self, lambda: shuffled_coordinates(rows)), delta[0].numel()

        def draw() -> Tensor:
            order.turn = (order.turn + 1) % order.movable
            chosen, zeros = order.coordinates.gather(1, order.turn), torch.zeros_like(delta)
            return zeros.flatten(1).scatter_(1, chosen, count**0.5).view(delta.shape)

        pairs, probe = min(self.pairs, count), self.probe / count**0.5
        return central_differences(problem, rows, delta, draw, pairs, probe)
