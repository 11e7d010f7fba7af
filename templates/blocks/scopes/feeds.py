"""Feeds: the images on which a shared perturbation is measured at each step."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from advgen.templates.blocks.problem import Problem
from advgen.templates.blocks.rows import Rows


class Feed(Protocol):
    """The images that the shared perturbation is measured on during one step."""

    def advance(self, problem: Problem) -> None:
        """Move on to the next step."""

    def batches(self, problem: Problem) -> Iterator[Rows]:
        """This step's images with their targets; the same ones until the next `advance`."""


class Minibatches:
    """A few images for each step, in a new order in each epoch."""

    def __init__(self, *, minibatch: int = 32) -> None:
        self.minibatch = minibatch
        self.waiting: list[Tensor] = []
        self.current: Rows | None = None

    def advance(self, problem: Problem) -> None:
        self.current = None

    def next_images(self, problem: Problem) -> Rows:
        if not self.waiting:
            self.waiting = [*torch.randperm(len(problem.x), device="cpu").split(self.minibatch)]
        return problem.load(self.waiting.pop(0))

    def batches(self, problem: Problem) -> Iterator[Rows]:
        self.current = self.current or self.next_images(problem)
        yield self.current


class WholeSet:
    """Every image at every step, for optimisers that compare the losses of different steps."""

    def advance(self, problem: Problem) -> None:
        pass

    def batches(self, problem: Problem) -> Iterator[Rows]:
        indices = torch.arange(len(problem.x), device="cpu").split(problem.model.batch_size)
        return map(problem.load, indices)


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
            following = ["x"] if images.is_fixed else ["x", "labels", "weight", "sign"]
            moved: dict[str, Any] = {name: self.moved(getattr(images, name)) for name in following}
            yield replace(images, **moved)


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
        return replace(images, **vars(problem.target(replace(problem, y=None), images)))


class FixedSynthetic(Synthetic):
    """The same made-up images at every step."""

    def advance(self, problem: Problem) -> None:
        pass
