"""The L0 norms: how many values, or how many pixels, have changed."""

import torch
from torch import Tensor

from advgen.templates.blocks.distances import room_towards, total
from advgen.templates.blocks.rows import Rows


def among_largest(worth: Tensor, count: Tensor) -> Tensor:
    """Marks the `count` largest entries of each row. A fraction rounds down; ties never add any."""
    order = worth.flatten(1).argsort(dim=1, descending=True)
    chosen = torch.arange(1, order.shape[1] + 1, device=order.device) <= count.view(-1, 1)
    return torch.zeros_like(chosen).scatter_(1, order, chosen).view(worth.shape)


class L0:
    def pooled(self, values: Tensor) -> Tensor:
        """The sum over each unit that the norm counts."""
        return values

    def size(self, delta: Tensor, rows: Rows) -> Tensor:
        return self.pooled(delta.abs()).count_nonzero((1, 2, 3)).to(delta.dtype)

    def project(self, delta: Tensor, rows: Rows) -> Tensor:
        # Keep the units that, once inside the box, come closer to `delta` than zero does by most.
        inside = delta.clamp(rows.low, rows.high)
        return inside * among_largest(self.pooled(inside * (2 * delta - inside)), rows.radius)

    def steepest(self, gradient: Tensor, delta: Tensor, rows: Rows) -> Tensor:
        # Towards the best corner of ball and box, which a step of one radius reaches. A shorter
        # one displaces the units in use only by those that are worth much more, or it would cycle.
        room = room_towards(-gradient, rows)
        gain = self.pooled(gradient.abs() * room)
        chosen = among_largest(gain, rows.radius)
        in_use = (-total(gradient * delta)).maximum(total(gain * chosen) / 4).clamp(min=1e-37)
        reach = (2 * total(chosen) * (gain * chosen) / in_use).clamp(min=1) * chosen
        return -gradient.sign() * room * reach / rows.radius.clamp(min=1)


class PixelL0(L0):
    def pooled(self, values: Tensor) -> Tensor:
        return values.sum(1, keepdim=True)
