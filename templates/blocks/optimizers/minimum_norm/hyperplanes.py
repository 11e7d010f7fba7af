"""Taking the decision boundary for a hyperplane: the step onto it, and the choice of its class."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from advgen.templates.blocks.core.tensors import total
from advgen.templates.blocks.losses import margin, own_and_rivals, rival_margin
from advgen.templates.blocks.problem import Estimator, Problem
from advgen.templates.blocks.rows import Ball, Outcome, Rows, Table, per_row, record


def step_to_hyperplane(
    problem: Problem, rows: Rows, origin: Tensor, gradient: Tensor, excess: Tensor
) -> Tensor:
    """The shortest step within the box that takes a linear function from `excess` to zero."""
    gradient, wanted = gradient * per_row(excess.sign()), per_row(excess.abs())
    last = gained = torch.zeros_like(wanted)
    box = Ball(radius=last + 1e-6, low=rows.low - origin, high=rows.high - origin)
    zero = torch.zeros_like(origin)
    # What the best step gains is concave in its length, so secants close in from below.
    for _ in range(7):
        step = box.radius * problem.distance.steepest(gradient, zero, box)
        gain = -total(gradient * step.clamp_(box.low, box.high))
        further = (wanted - gain) * (box.radius - last) / (gain - gained)
        if not (further.abs() > 1e-4 * box.radius).any():
            break
        last, gained = box.radius, gain
        box.radius = (last + further.nan_to_num(0, 0, 0)).clamp(min=1e-12)
    return step


def hyperplane_distance(problem: Problem, rows: Rows, outcome: Outcome) -> Tensor:
    """Roughly how far the loss is from zero, if it were linear."""
    ball = rows.ball.resized(torch.ones_like(rows.radius))
    direction = problem.distance.steepest(outcome.gradient, outcome.delta, ball)
    return (per_row(outcome.loss) / total(outcome.gradient * direction)).abs().nan_to_num(0, 0)


def likeliest_rivals(problem: Problem, rows: Rows, count: int) -> Tensor:
    """The other classes that score highest on the clean images, as (N, count, 1, 1)."""
    others = own_and_rivals(problem.model.read(rows), rows)[1]
    return others.topk(min(count, others.shape[1] - 1), 1).indices


@record
class RivalSlopes(Table):
    rivals: Tensor  # (N, count, 1, 1)
    slopes: Tensor  # of the margin over each rival, when it was last measured
    turn: Tensor  # the place of the rival that was measured in its turn


class NearestRival:
    """The margin over the class whose boundary, as a hyperplane, is nearest."""

    def __init__(self, *, estimator: Estimator, rivals: int = 9) -> None:
        self.estimator, self.rivals = estimator, rivals

    def __call__(self, problem: Problem, rows: Rows, delta: Tensor) -> Outcome:
        is_first = self not in rows.states
        state = rows.state_of(self, lambda: self.unmeasured(problem, rows))
        places = torch.ones_like(state.slopes, dtype=torch.long).cumsum(1) - 1
        if not is_first and places.shape[1] > 2:
            places = self.two_places(problem, rows, state, delta)
        count, each = places.shape[1], torch.arange(len(delta), device=delta.device)
        pairs, delta = rows[each.repeat_interleave(count)], delta.repeat_interleave(count, 0)
        pairs.rival = state.rivals.flatten(1).gather(1, places).view(-1, 1, 1)
        margins = self.estimator(replace(problem, loss=rival_margin), pairs, delta)
        radius = torch.full_like(pairs.radius, 1e-3)
        nearby = Ball(radius=radius, low=pairs.low - delta, high=pairs.high - delta)
        direction = problem.distance.steepest(margins.gradient, torch.zeros_like(delta), nearby)
        slope = total(margins.gradient * direction).abs().view(-1, count)
        state.slopes = state.slopes.scatter(1, places, slope)
        away = (margins.loss.abs().view(-1, count) / slope).nan_to_num(math.inf)
        return margins[each * count + away.argmin(1)]

    def unmeasured(self, problem: Problem, rows: Rows) -> RivalSlopes:
        rivals = likeliest_rivals(problem, rows, self.rivals)
        slopes = torch.ones_like(rivals, dtype=rows.low.dtype).flatten(1)
        return RivalSlopes(rivals=rivals, slopes=slopes, turn=torch.zeros_like(rows.slot)[:, None])

    def two_places(self, problem: Problem, rows: Rows, state: RivalSlopes, delta: Tensor) -> Tensor:
        """The rival that is nearest by its margin now and its last slope, and one in turn."""
        shown = Rows(x=problem.space.render(rows.x, delta), index=rows.index)
        own, others = own_and_rivals(problem.model.read(shown), rows)
        away = (own[:, None] - others.gather(1, state.rivals)).flatten(1).abs() / state.slopes
        nearest = away.nan_to_num(math.inf).argmin(1, keepdim=True)
        state.turn = (state.turn + 1) % away.shape[1]
        return torch.cat([nearest, (state.turn + (state.turn == nearest)) % away.shape[1]], 1)


def leading_rival(problem: Problem, rows: Rows, delta: Tensor, *, estimator: Estimator) -> Outcome:
    """The margin over the class that is now the best of the others."""
    return estimator(replace(problem, loss=margin), rows, delta)
