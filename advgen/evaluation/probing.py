"""Looking at a model before the run, for what would make an attack fail without a sign."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from advgen.evaluation.errors import InputError
from advgen.evaluation.subject import Subject
from advgen.templates.blocks.outputs import StraightThrough

Gradients = Literal["alive", "revivable", "dead", "unused"]


@dataclass(frozen=True)
class Traits:
    task: str
    classes: int | None  # None if the model gives labels only
    is_random: bool


def probe(subject: Subject, images: Tensor) -> Traits:
    """Also sets the subject to show attacks logits of an ordinary size."""
    try:
        first, second = (subject.in_batches(images, subject.answer) for _ in range(2))
    except RuntimeError as error:
        raise InputError(
            f"the model fails on images of shape {tuple(images.shape)}: {error}"
        ) from error
    task = "segmentation" if first.ndim > 2 else "classification"
    if not first.is_floating_point():
        return Traits(task, None, not torch.equal(first, second))
    if first.isnan().all():
        raise InputError("the model's scores for clean images are all NaN")
    finite = first.nan_to_num(0, 0, 0)
    spread = float((finite.amax(1) - finite.amin(1)).median())
    subject.gives_probabilities = bool((first >= 0).all() and (first.sum(1) - 1).abs().max() < 0.02)
    if not subject.gives_probabilities and spread > 0 and not 0.05 < spread < 100:
        subject.temperature = spread / 10
    # Some kernels differ in their last bits from one call to the next.
    noise = float((finite - second.nan_to_num(0, 0, 0)).abs().max())
    return Traits(task, first.shape[1], noise > 1e-4 * spread)


def gradient_health(subject: Subject, images: Tensor) -> Gradients:
    if _has_gradient(subject, images):
        return "alive"
    with StraightThrough():
        return "revivable" if _has_gradient(subject, images) else "dead"


def _has_gradient(subject: Subject, images: Tensor) -> bool:
    def moves(batch: Tensor) -> Tensor:
        with torch.enable_grad():
            scores = subject(batch.requires_grad_())
            if not scores.requires_grad:
                return batch.new_zeros(len(batch), dtype=torch.bool)
            best = scores.topk(2, 1).values
            lead = (best[:, 0] - best[:, 1]).sum()
            (gradient,) = torch.autograd.grad(lead, batch, materialize_grads=True)
        return gradient.nan_to_num().flatten(1).any(1)

    try:
        return bool(subject.in_batches(images, moves).all())
    except RuntimeError:  # for example `.numpy()` on a tensor that requires a gradient
        return False
