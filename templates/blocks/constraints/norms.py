"""The Lp norms. Each projects onto its ball and the box at once: in turn would be weaker."""

from typing import Any

import torch
from torch import Tensor

from advgen.templates.blocks.core.tensors import TINY, among_largest, total, unit
from advgen.templates.blocks.problem import Problem
from advgen.templates.blocks.rows import Ball, Rows, per_row


class Linf:
    def size(self, delta: Tensor, ball: Ball) -> Tensor:
        return delta.abs().amax((1, 2, 3))

    def project(self, delta: Tensor, ball: Ball) -> Tensor:
        return delta.minimum(ball.radius).maximum(-ball.radius).clamp_(ball.low, ball.high)

    def steepest(self, gradient: Tensor, delta: Tensor, ball: Ball) -> Tensor:
        return gradient.sign().neg_()


def room_towards(direction: Tensor, ball: Ball) -> Tensor:
    """How far from zero the box lets each value go in a direction."""
    return (direction > 0) * ball.high - (direction < 0) * ball.low


class L2:
    def size(self, delta: Tensor, ball: Ball) -> Tensor:
        return torch.linalg.vector_norm(delta, dim=(1, 2, 3))

    def project(self, delta: Tensor, ball: Ball) -> Tensor:
        # The answer is clamp(t * delta). Its squared norm is concave in t**2, so Newton's method
        # approaches the right t from below and stays inside the ball.
        length = total(delta.square()).sqrt().clamp(min=1e-20)
        scale = (ball.radius / length).clamp(max=1)
        for _ in range(3):
            scaled = scale * delta
            squares = scaled.clamp(ball.low, ball.high).square_()
            free = total(squares * (squares >= scaled.square_())).clamp(min=1e-30)
            slack = (ball.radius**2 - total(squares)).relu()
            scale = (scale * (1 + slack / free).clamp(max=1e30).sqrt()).clamp(max=1)
        return (scale * delta).clamp_(ball.low, ball.high)

    def steepest(self, gradient: Tensor, delta: Tensor, ball: Ball) -> Tensor:
        movable = ((gradient > 0) & (delta > ball.low)) | ((gradient < 0) & (delta < ball.high))
        return unit(-gradient * movable)


class L1:
    def size(self, delta: Tensor, ball: Ball) -> Tensor:
        return delta.abs().sum((1, 2, 3))

    def project(self, delta: Tensor, ball: Ball) -> Tensor:
        # The answer shrinks every value by one threshold, which bisection finds.
        size, room = delta.abs(), room_towards(delta, ball)
        too_low = torch.zeros_like(ball.radius)
        enough = size.amax((1, 2, 3), keepdim=True) * (total(size.minimum(room)) > ball.radius)
        for _ in range(24):
            middle = (too_low + enough) / 2
            inside = total((size - middle).relu_().clamp_(max=room)) <= ball.radius
            too_low, enough = too_low.where(inside, middle), middle.where(inside, enough)
        return delta.sign() * (size - enough).relu_().clamp_(max=room)

    def steepest(self, gradient: Tensor, delta: Tensor, ball: Ball) -> Tensor:
        # The best corner of ball and box: fill the values with the largest gradients first.
        order = gradient.abs().flatten(1).argsort(dim=1, descending=True)
        room = room_towards(-gradient, ball).flatten(1).gather(1, order)
        spent = (ball.radius.flatten(1) - room.cumsum(1) + room).relu().minimum(room)
        corner = torch.zeros_like(spent).scatter_(1, order, spent).view(gradient.shape)
        return -gradient.sign() * corner / total(corner).clamp(min=1e-20)


class L0:
    def pooled(self, values: Tensor) -> Tensor:
        """The sum over each unit that the norm counts."""
        return values

    def size(self, delta: Tensor, ball: Ball) -> Tensor:
        return self.pooled(delta.abs()).count_nonzero((1, 2, 3)).to(delta.dtype)

    def project(self, delta: Tensor, ball: Ball) -> Tensor:
        # Keep the units that, once inside the box, come closer to `delta` than zero does by most.
        inside = delta.clamp(ball.low, ball.high)
        return inside * among_largest(self.pooled(inside * (2 * delta - inside)), ball.radius)

    def steepest(self, gradient: Tensor, delta: Tensor, ball: Ball) -> Tensor:
        # Towards the best corner of ball and box, which a step of one radius reaches. A shorter
        # one displaces the units in use only by those that are worth much more, or it would cycle.
        room = room_towards(-gradient, ball)
        gain = self.pooled(gradient.abs() * room)
        chosen = among_largest(gain, ball.radius)
        in_use = (-total(gradient * delta)).maximum(total(gain * chosen) / 4).clamp(min=TINY)
        reach = (2 * total(chosen) * (gain * chosen) / in_use).clamp(min=1) * chosen
        return -gradient.sign() * room * reach / ball.radius.clamp(min=1)


class PixelL0(L0):
    def pooled(self, values: Tensor) -> Tensor:
        return values.sum(1, keepdim=True)


def pooled(problem: Problem, values: Tensor) -> Tensor:
    """The sum over each unit that the problem's L0 distance counts."""
    distance: Any = problem.distance
    sums: Tensor = distance.pooled(values)
    return sums


def widest_radius(problem: Problem, rows: Rows) -> Tensor:
    """That of the smallest ball around the box."""
    return per_row(problem.distance.size(torch.maximum(rows.high, -rows.low), rows.ball))
