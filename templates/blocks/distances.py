"""The Lp norms. Each projects onto its ball and the box at once: in turn would be weaker."""

import torch
from torch import Tensor

from advgen.templates.blocks.rows import Rows


class Linf:
    def size(self, delta: Tensor, rows: Rows) -> Tensor:
        return delta.abs().amax((1, 2, 3))

    def project(self, delta: Tensor, rows: Rows) -> Tensor:
        return delta.minimum(rows.radius).maximum(-rows.radius).clamp_(rows.low, rows.high)

    def steepest(self, gradient: Tensor, delta: Tensor, rows: Rows) -> Tensor:
        return gradient.sign().neg_()


def total(values: Tensor) -> Tensor:
    return values.sum((1, 2, 3), keepdim=True)


def room_towards(direction: Tensor, rows: Rows) -> Tensor:
    """How far from zero the box lets each value go in a direction."""
    return (direction > 0) * rows.high - (direction < 0) * rows.low


def unit(vector: Tensor) -> Tensor:
    """Of Euclidean length one, even where the squares would overflow or underflow."""
    vector = vector / vector.abs().amax((1, 2, 3), keepdim=True).clamp(min=1e-37)
    return vector / total(vector.square()).sqrt().clamp(min=1)


class L2:
    def size(self, delta: Tensor, rows: Rows) -> Tensor:
        return torch.linalg.vector_norm(delta, dim=(1, 2, 3))

    def project(self, delta: Tensor, rows: Rows) -> Tensor:
        # The answer is clamp(t * delta). Its squared norm is concave in t**2, so Newton's method
        # approaches the right t from below and stays inside the ball.
        length = total(delta.square()).sqrt().clamp(min=1e-20)
        scale = (rows.radius / length).clamp(max=1)
        for _ in range(3):
            scaled = scale * delta
            squares = scaled.clamp(rows.low, rows.high).square_()
            free = total(squares * (squares >= scaled.square_())).clamp(min=1e-30)
            slack = (rows.radius**2 - total(squares)).relu()
            scale = (scale * (1 + slack / free).clamp(max=1e30).sqrt()).clamp(max=1)
        return (scale * delta).clamp_(rows.low, rows.high)

    def steepest(self, gradient: Tensor, delta: Tensor, rows: Rows) -> Tensor:
        movable = ((gradient > 0) & (delta > rows.low)) | ((gradient < 0) & (delta < rows.high))
        return unit(-gradient * movable)


class L1:
    def size(self, delta: Tensor, rows: Rows) -> Tensor:
        return delta.abs().sum((1, 2, 3))

    def project(self, delta: Tensor, rows: Rows) -> Tensor:
        # The answer shrinks every value by one threshold, which bisection finds.
        size, room = delta.abs(), room_towards(delta, rows)
        too_low = torch.zeros_like(rows.radius)
        enough = size.amax((1, 2, 3), keepdim=True) * (total(size.minimum(room)) > rows.radius)
        for _ in range(24):
            middle = (too_low + enough) / 2
            inside = total((size - middle).relu_().clamp_(max=room)) <= rows.radius
            too_low, enough = too_low.where(inside, middle), middle.where(inside, enough)
        return delta.sign() * (size - enough).relu_().clamp_(max=room)

    def steepest(self, gradient: Tensor, delta: Tensor, rows: Rows) -> Tensor:
        # The best corner of ball and box: fill the values with the largest gradients first.
        order = gradient.abs().flatten(1).argsort(dim=1, descending=True)
        room = room_towards(-gradient, rows).flatten(1).gather(1, order)
        spent = (rows.radius.flatten(1) - room.cumsum(1) + room).relu().minimum(room)
        corner = torch.zeros_like(spent).scatter_(1, order, spent).view(gradient.shape)
        return -gradient.sign() * corner / total(corner).clamp(min=1e-20)
