"""SSIM and Wasserstein bounds, and an Lp bound beside another measure.

These sizes depend on the image. So each space scales delta until a plain norm of it bounds the
measure on any image, and the optimisers and scopes of that norm apply unchanged.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from advgen.templates.blocks.core.tensors import clip, total
from advgen.templates.blocks.problem import Distance, Space
from advgen.templates.blocks.rows import Ball, choose


def window_means(images: Tensor) -> Tensor:
    """Under SSIM's Gaussian window, of 11 pixels or the side of the image, wherever it fits."""
    for _ in range(2):
        side = images.shape[3]
        span, size = torch.arange(side, device=images.device), min(11, side)
        apart = span[:, None] - span[: side - size + 1] - (size - 1) / 2
        window = (-apart.square() / 4.5).exp() * (apart.abs() < size / 2)
        images = (images @ (window / window.sum(0))).mT
    return images


class SimilarStructure:
    """A change in the direction of delta, so large that 1 - SSIM is at most its L2 norm."""

    def __init__(self, *, space: Space) -> None:
        self.space = space

    def bounds(self, x: Tensor) -> tuple[Tensor, Tensor]:
        low, high = self.space.bounds(x)
        reach = (high > low) * 2 / math.sqrt(x[0].numel())
        return -reach, reach

    def render(self, x: Tensor, delta: Tensor) -> Tensor:
        budget = 0.999 * (total(delta.square()) + 1e-24).sqrt()
        mean = window_means(x)
        texture = 2 * (window_means(x * x) - mean.square()).relu() + 0.03**2
        # Texture hides a change, so steps are longer there. This overshoots, and is scaled back.
        hiding = functional.interpolate(texture, x.shape[2:], mode="bilinear").sqrt()
        step = 4 * hiding * delta * (x[0].numel() / budget.detach()).sqrt()
        change = clip(self.space.render(x, step)) - x
        shift = window_means(change)
        spread = window_means(change * change) - shift.square()
        shared = 2 * (window_means(x * change) - mean * shift)

        def excess(scale: Tensor) -> Tensor:
            moved, added = scale * shift, scale.square() * spread
            light = moved.square() / (mean.square() + (mean + moved).square() + 0.01**2)
            structure = added / (texture + scale * shared + added)
            return (light + structure - light * structure).mean((1, 2, 3), keepdim=True) - budget

        with torch.no_grad():
            fits = excess(torch.ones_like(budget)) <= 0
            scale = fits.float()
            for halving in range(1, 11):
                longer = (scale + 0.5**halving).clamp(max=1)
                scale = longer.where(excess(longer) <= 0, scale)
        if change.requires_grad:  # the scale follows the bound: differentiate it implicitly
            left = excess(scale)
            slope = ((excess(scale + 0.01) - left) / 0.01).detach().clamp(min=1e-9)
            scale = scale - ~fits * (left - left.detach()) / slope
        return clip(x + scale * change)


NEIGHBOURS = ((0, 1), (1, 0), (1, 1), (1, -1))


def across_edges(values: Tensor, way: int) -> Tensor:
    """Values (N, C, edges, H, W) from each edge's far end (1), or sent there (-1)."""
    edges = values.expand(-1, -1, len(NEIGHBOURS), -1, -1).unbind(2)
    pads = [(-way * right, way * right, -way * down, way * down) for down, right in NEIGHBOURS]
    return torch.stack([*map(functional.pad, edges, pads)], 2)


class MassTransport:
    """Brightness flows between neighbouring pixels. The L1 norm of delta bounds the work done."""

    def __init__(self, *, space: Space, lp_eps: float = 1.0) -> None:
        self.space, self.lp_eps = space, lp_eps

    def rooms(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """How much each value may give, and how much it may take."""
        low, high = self.space.bounds(x)
        return (-low).clamp(max=self.lp_eps)[:, :, None], high.clamp(max=self.lp_eps)[:, :, None]

    def flux_per_work(self, x: Tensor) -> Tensor:
        lengths = x.new_tensor([math.hypot(*each) for each in NEIGHBOURS])
        return total(x)[..., None] / lengths.view(-1, 1, 1)

    def bounds(self, x: Tensor) -> tuple[Tensor, Tensor]:
        give, take = self.rooms(x)
        rate = self.flux_per_work(choose(x.flatten(1).any(1), x, x + 0.5))
        back, forth = take.minimum(across_edges(give, 1)), give.minimum(across_edges(take, 1))
        return -(back / rate).flatten(1, 2), (forth / rate).flatten(1, 2)

    def render(self, x: Tensor, delta: Tensor) -> Tensor:
        edges = across_edges(torch.ones_like(x[:1, :1, None]), 1) * self.flux_per_work(x)
        flux = delta.unflatten(1, (x.shape[1], -1)) * edges
        # Clipping would lose mass, so the flows that would overdraw or overfill a pixel are cut.
        with torch.no_grad():
            give, take = self.rooms(x)
            forth, back = flux.relu(), (-flux).relu()
            out = (forth + across_edges(back, -1)).sum(2, keepdim=True)
            into = (back + across_edges(forth, -1)).sum(2, keepdim=True)
            give = (give.minimum(x[:, :, None]) / (out + 1e-12)).clamp(max=1)
            take = (take.minimum(1 - x[:, :, None]) / (into + 1e-12)).clamp(max=1)
            allowed = torch.where(
                flux > 0, give.minimum(across_edges(take, 1)), take.minimum(across_edges(give, 1))
            )
        flux = flux * allowed
        return clip(x + (across_edges(flux, -1) - flux).sum(2))


def lp_ball(x: Tensor, radius: float) -> Ball:
    return Ball(low=-x, high=1 - x, radius=x.new_full((len(x), 1, 1, 1), radius))


class LpProjected:
    """Another space, whose change to the image is projected onto an Lp ball."""

    def __init__(self, *, space: Space, ball: Distance, lp_eps: float) -> None:
        self.space, self.ball, self.lp_eps = space, ball, lp_eps

    def bounds(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.space.bounds(x)

    def render(self, x: Tensor, delta: Tensor) -> Tensor:
        images = self.space.render(x, delta)
        change = self.ball.project(images.detach() - x, lp_ball(x, self.lp_eps))
        return x + change + (images - images.detach())  # the gradient passes the projection


class LpShrunk(LpProjected):
    """For changes that cannot be trimmed value by value: delta shrinks until the image fits."""

    def render(self, x: Tensor, delta: Tensor) -> Tensor:
        ball = lp_ball(x, self.lp_eps)
        with torch.no_grad():
            # Bisection for the fewest quarter halvings; the last of them stands for no change.
            enough = torch.full_like(ball.radius, 63)
            for fewer in 32, 16, 8, 4, 2, 1:
                change = self.space.render(x, delta * 2 ** ((fewer - enough) / 4)) - x
                fits = self.ball.size(change, ball) <= self.lp_eps
                enough = choose(fits, enough - fewer, enough)
        return self.space.render(x, delta * 2 ** (-enough / 4) * (enough < 63))
