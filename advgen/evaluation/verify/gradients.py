"""Measuring how well a model's gradients, seen through some reader blocks, guide an attack."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

import torch
from torch import Tensor

from advgen.evaluation.tasks.base import ReaderBlock
from advgen.evaluation.verify.adapter import ModelAdapter, blaming_the_model
from advgen.evaluation.verify.operations import Operations
from advgen.templates.blocks.model import forked_rng

# In levels of 255. They grow, since a coarse model does not notice the first ones.
STEPS = 1, 1, 2, 4, 8, 16, 32, 64


@dataclass
class Walk:
    """A few signed steps along the gradients, judged by the real model."""

    progress: float  # by how much its confidence fell, on a scale that flattens past the boundary
    is_stepwise: bool  # whether its output moved in jumps that the gradients did not foresee


@dataclass
class GradientTrial:
    """Nothing is measured before it is asked for: the first gradient takes one pass each way."""

    model: ModelAdapter
    images: Tensor
    blocks: Sequence[ReaderBlock]
    operations: Operations = field(default_factory=Operations)

    @cached_property
    def gradient(self) -> Tensor:
        return self._gradient_at(self.images)

    @property
    def is_usable(self) -> bool:
        return bool(self.gradient.nan_to_num().flatten(1).any(1).all())

    def is_like(self, other: "GradientTrial") -> bool:
        """Whether the two have the same gradient, up to rounding."""
        own, others = self.gradient.nan_to_num(0, 0, 0), other.gradient.nan_to_num(0, 0, 0)
        return bool((own - others).abs().max() <= 1e-4 * own.abs().max())

    @cached_property
    def walk(self) -> Walk:
        """A random model makes the same draws at every step, if it uses torch's generators."""
        confidence = self.model.reader.confidence
        point, clean, seen = self.images.cpu(), self._real(self.images), self._scores(self.images)
        start, falls, foreseen, still = confidence(clean, clean), [], [], 0.0
        for step in STEPS:
            gradient = self._gradient_at(point.to(self.images), seen).nan_to_num(0, 1, -1)
            moved = (point - step / 255 * gradient.sign()).clamp(0, 1)
            foreseen.append((gradient * (point - moved)).flatten(1).sum(1))
            point, output = moved, self._real(moved.to(self.images))
            falls.append((start - confidence(output, clean)).nan_to_num(0, 0, 0))
            still = still or float((output == clean).float().mean()) * (len(falls) == 1)
        fallen, scale = torch.stack(falls), start.abs().mean().clamp(min=1e-12)
        is_unforeseen = torch.stack(foreseen).sum() < 0.5 * fallen[-1].sum()
        return Walk(float((fallen / scale).asinh().mean()), bool(is_unforeseen) or still >= 0.5)

    def _real(self, images: Tensor) -> Tensor:
        with forked_rng():
            return self.model.in_batches(images, self.model.scores)

    def _scores(self, images: Tensor) -> Tensor:
        with forked_rng():
            return self.model.in_batches(images, partial(self.model.scores, blocks=self.blocks))

    def _gradient_at(self, images: Tensor, clean: Tensor | None = None) -> Tensor:
        """Zero if the model has no derivative. Any other failure is an error of its own."""

        def of_confidence(batch: Tensor, reference: Tensor | None) -> Tensor:
            with torch.enable_grad():
                with self.operations:
                    scores = self.model.scores(batch.requires_grad_().clone(), self.blocks)
                held = scores if reference is None else reference
                confidence = self.model.reader.confidence(scores, held).sum()
                if not confidence.requires_grad:
                    return torch.zeros_like(batch)
                with blaming_the_model(" in its backward pass"):
                    return torch.autograd.grad(confidence, batch, materialize_grads=True)[0]

        try:
            with forked_rng():
                if clean is None:
                    return self.model.in_batches(images, partial(of_confidence, reference=None))
                size = self.model.batch_size or len(images)
                batches = zip(images.clone().split(size), clean.split(size), strict=True)
                return torch.cat([of_confidence(*each).cpu() for each in batches])
        except RuntimeError as error:
            if _means_no_derivative(error):
                return torch.zeros_like(images, device="cpu")
            raise


def _means_no_derivative(error: RuntimeError) -> bool:
    """As torch words it for `.numpy()` or `out=` on a graph, and for an operator without one."""
    signs = "requires grad", "require grad", "derivative for", "no autograd formula"
    signs_of_modes = "Inference tensors", "graph leaves"
    is_known = any(each in str(error) for each in (*signs, *signs_of_modes))
    return isinstance(error, NotImplementedError) or is_known
