"""Feeds that get more out of few images, or do without any."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from advgen.templates.blocks.problem import Problem
from advgen.templates.blocks.rows import Rows
from advgen.templates.blocks.shared import Feed, Minibatches
from advgen.templates.blocks.targets import shares


class Jittered:
    """Mirrors and shifts the scenes under the perturbation, so that it cannot memorise them."""

    def __init__(self, *, feed: Feed, jitter: float = 0.1) -> None:
        self.feed, self.jitter = feed, jitter
        self.draw = torch.rand(3, device="cpu").tolist()

    def advance(self, problem: Problem) -> None:
        self.feed.advance(problem)
        self.draw = torch.rand(3, device="cpu").tolist()

    def moved(self, maps: Tensor) -> Tensor:
        """Along the last two axes; what moves in is the reflection of the border."""
        for axis, draw in zip((-2, -1), self.draw, strict=False):
            last = maps.shape[axis] - 1
            source = torch.arange(last + 1, device=maps.device) + int(
                (2 * draw - 1) * self.jitter * last
            )
            maps = maps.index_select(axis, last - (last - source.abs()).abs())
        return maps.flip(-1) if self.draw[2] < 0.5 else maps

    def batches(self, problem: Problem) -> Iterator[Rows]:
        for images in self.feed.batches(problem):
            following = ["x"] if hasattr(images, "fixed") else ["x", "labels", "weight", "sign"]
            yield Rows(
                **vars(images) | {name: self.moved(vars(images)[name]) for name in following}
            )


class Pooled(Minibatches):
    """For goals that edit a small class: every edited pixel of the set weighs the same.

    Half of the steps draw images by how many such pixels they have.
    """

    def __init__(self, *, minibatch: int = 1, emphasis: float = 0.1) -> None:
        super().__init__(minibatch=minibatch)
        self.emphasis = emphasis
        self.edited: dict[int, float] = {}

    def next_images(self, problem: Problem) -> Rows:
        if any(self.edited.values()) and torch.rand((), device="cpu") < 0.5:
            seen = torch.tensor(list(self.edited.items()), device="cpu", dtype=torch.float64)
            drawn = seen[:, 1].multinomial(self.minibatch, replacement=True)
            images = problem.load(seen[drawn, 0].long())
        else:
            images = super().next_images(problem)
        edited = images.edited.float()
        self.edited.update(zip(images.index.tolist(), edited.mean((1, 2)).tolist(), strict=True))
        mean_share = max(sum(self.edited.values()) / len(self.edited), 1e-6)
        images.weight = shares(1 + edited * max(self.emphasis / mean_share - 1, 0))
        return images


class Synthetic(Minibatches):
    """Smooth random colours with some grain. Of the attack's images it takes only the shape."""

    def next_images(self, problem: Problem) -> Rows:
        count, (channels, *size) = min(self.minibatch, len(problem.x)), problem.x[0].shape
        cells = int(torch.randint(2, 17, (), device="cpu"))
        coarse = torch.rand(count, channels, cells, cells, device=problem.model.like.device)
        x = functional.interpolate(coarse, size, mode="bilinear")
        x = (x + 0.05 * torch.rand((), device="cpu") * torch.randn_like(x)).clamp(0, 1)
        # Passes are booked on the attack's images in turn, and the targets are the predictions.
        index = problem.model.passes.argsort(stable=True)[:count]
        images = Rows(x=x, index=index)
        return Rows(**vars(images), **vars(problem.target(replace(problem, y=None), images)))


class FixedSynthetic(Synthetic):
    """The same made-up images at every step."""

    def advance(self, problem: Problem) -> None:
        pass
