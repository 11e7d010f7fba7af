"""A small classifier that records what an attack does to it, and whose answers can be changed."""

import hashlib
import math
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch
from torch import Tensor, nn

CLASSES = 10
HIDDEN = 32
# Two labels, each on images whose runners-up differ: a target shows as agreement within a label.
LABELS = (3, 7)
IMAGES_PER_LABEL = 8

Attack = Callable[..., Any]
Answer = Callable[[Tensor, Tensor], Tensor]  # images and true scores -> the scores shown


class Stopped(BaseException):
    """Ends a run that has shown enough. No Exception, so that no attack swallows it."""


@dataclass
class Run:
    queries: list[bytes] = field(default_factory=list)  # a digest of each call's images
    forward: int = 0
    backward: int = 0
    builds_graph_of_gradient: bool = False
    adversarial: Tensor | None = None  # None if it was stopped

    def repeats(self, other: "Run") -> bool:
        return self.queries == other.queries and self.ends_like(other)

    def ends_like(self, other: "Run") -> bool:
        if self.adversarial is None or other.adversarial is None:
            return False
        return torch.equal(self.adversarial, other.adversarial)


@contextmanager
def _seeded() -> Iterator[None]:
    """Attacks draw from all three generators. Each is left as it was found."""
    states = random.getstate(), numpy.random.get_state()
    with torch.random.fork_rng([]), torch.inference_mode(False), torch.enable_grad():
        try:
            random.seed(0)
            numpy.random.seed(0)
            torch.default_generator.manual_seed(0)
            yield
        finally:
            random.setstate(states[0])
            numpy.random.set_state(states[1])


class Instrument:
    """It is easy to fool with any usual budget, and no class is favoured, not even by noise."""

    def __init__(self, shape: tuple[int, int, int]) -> None:
        if len(shape) != 3 or min(shape) < 1 or math.prod(shape) < 2 * HIDDEN:
            raise ValueError(
                f"shape must be (channels, height, width) with at least {2 * HIDDEN} values"
                f" in all, but it is {shape}"
            )
        with _seeded(), torch.no_grad():
            first = nn.Linear(math.prod(shape), HIDDEN, device="cpu")
            last = nn.Linear(HIDDEN, CLASSES, bias=False, device="cpu")
            nn.init.orthogonal_(first.weight, 4)
            nn.init.orthogonal_(last.weight, 4)
            first.bias.copy_(-0.5 * first.weight.sum(1))
            self._network = nn.Sequential(nn.Flatten(), first, nn.Tanh(), last).eval()
            pool = torch.randint(64, 192, (400, *shape), device="cpu") / 255
            predicted = self.scores(pool).argmax(1)
            self.x = torch.cat([pool[predicted == label][:IMAGES_PER_LABEL] for label in LABELS])
            self.y = self.scores(self.x).argmax(1)

    def scores(self, images: Tensor) -> Tensor:
        with torch.no_grad():
            return self._network(images)

    def run(
        self,
        attack: Attack,
        *,
        y: Tensor | None = None,
        answer: Answer | None = None,
        stop: Callable[[Run], bool] | None = None,
    ) -> Run:
        run = Run()

        def on_gradient(gradient: Tensor) -> None:
            run.backward += len(gradient)
            run.builds_graph_of_gradient |= torch.is_grad_enabled()

        def before(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
            images = inputs[0].view_as(inputs[0])  # our own node, so that hooks do not pile up
            if images.requires_grad:
                images.register_hook(on_gradient)
            run.forward += len(images)
            run.queries.append(hashlib.sha1(images.numpy(force=True).tobytes()).digest())
            if stop and stop(run):
                raise Stopped
            return images

        with _seeded(), suppress(Stopped):
            model = deepcopy(self._network)
            model.register_forward_pre_hook(before)
            if answer:
                model.register_forward_hook(lambda _, inputs, scores: answer(inputs[0], scores))
            output = attack(model, self.x.clone(), (self.y if y is None else y).clone())
            run.adversarial = self._images_in(output)
        return run

    def _images_in(self, output: Any) -> Tensor:
        output = getattr(output, "adversarial", output)
        parts = list(output.values()) if isinstance(output, Mapping) else output
        for part in reversed(parts) if isinstance(parts, tuple | list) else [parts]:
            if isinstance(part, Tensor | numpy.ndarray) and part.shape == self.x.shape:
                images = torch.as_tensor(part).detach().to(self.x)
                if not images.isfinite().all():
                    raise ValueError("the attack returned images with NaN or infinite values")
                return images
        raise ValueError(
            f"attack(model, x, y) must return images shaped like x, {tuple(self.x.shape)}"
        )
