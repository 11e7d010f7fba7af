"""Looking at a model before the run, for what would make an attack fail without a sign."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from advgen.evaluation.checks import Check
from advgen.evaluation.errors import InputError
from advgen.evaluation.subject import Subject
from advgen.templates.blocks.outputs import StraightThrough

Gradients = Literal["alive", "patchy", "revivable", "dead"]


@dataclass(frozen=True)
class Traits:
    task: str
    classes: int | None  # None if the model gives labels only
    is_random: bool
    checks: tuple[Check, ...] = ()


def probe(subject: Subject, images: Tensor, is_white_box: bool) -> Traits:
    """Also sets the subject to show attacks logits of an ordinary size."""
    try:
        first = subject.in_batches(images, subject.answer)
    except RuntimeError as error:
        raise InputError(
            f"the model fails on images of shape {tuple(images.shape)}: {error}"
        ) from error
    task = "segmentation" if first.ndim > 2 else "classification"
    if first.isnan().all():
        raise InputError("the model's scores for clean images are all NaN")

    def differs(batch: Tensor, rows: slice) -> bool:
        again = subject.in_batches(batch, subject.answer)
        noise = (first.double() - again.double())[rows].nan_to_num(0, 0, 0).abs().max()
        # Some kernels differ in their last bits from one call to the next.
        return bool(noise > 1e-4 * _spread(first) * first.is_floating_point())

    # The first image among others: a steady model, as most are, is settled by this one call.
    is_unsteady = differs(torch.cat([images[:1], 1 - images[1:]]), slice(1))
    is_random = is_unsteady and differs(images, slice(None))
    checks = [] if is_random else [_steadiness(is_unsteady)]
    if not first.is_floating_point():
        return Traits(task, None, is_random, tuple(checks))
    checks.append(_normalise_scores(subject, images, first, is_white_box))
    return Traits(task, first.shape[1], is_random, tuple(checks))


def _steadiness(depends_on_batch: bool) -> Check:
    if not depends_on_batch:
        return Check("steady outputs", "passed", "The same image gives the same output.")
    return Check(
        "steady outputs",
        "failed",
        "The output for an image depends on the others in its batch, as with a BatchNorm that"
        " keeps no running statistics. The figures hold for these batches only.",
    )


def _spread(scores: Tensor) -> float:
    finite = scores.double().nan_to_num(0, 0, 0).view(len(scores), -1, *scores.shape[2:])
    return float((finite.amax(1) - finite.amin(1)).median())


def _normalise_scores(subject: Subject, images: Tensor, scores: Tensor, may_look: bool) -> Check:
    is_lone = scores.shape[1] == 2 and not scores[:, 0].any()
    in_unit = bool(((scores >= 0) & (scores <= 1)).all())
    behind = subject.logits(images[:1].clone()) if in_unit else None
    subject.gives_one_probability = is_lone and behind is not None
    sums_to_one = bool((scores.sum(1) - 1).abs().max() < 0.02) and not is_lone
    subject.gives_probabilities = behind is not None or (in_unit and sums_to_one)
    subject.shows_logits = may_look and behind is not None
    spread = _spread(behind if behind is not None and may_look else scores)
    is_logits = subject.shows_logits or not subject.gives_probabilities
    if is_logits and spread > 0 and not 0.05 < spread < 100:
        subject.temperature = spread / 10
    if subject.gives_probabilities:
        return Check("scores", "remedied", "The model gives probabilities; attacks got logits.")
    if subject.temperature != 1:
        return Check(
            "scores", "remedied", f"The logits span {spread:.3g}; attacks got them rescaled."
        )
    return Check("scores", "passed", "The model gives logits of an ordinary size.")


def gradient_health(subject: Subject, images: Tensor) -> Gradients:
    """Patchy gradients are usable, but NaN or infinite in places."""
    gradient = _gradient(subject, images)
    if _is_usable(gradient):
        return "alive" if gradient.isfinite().all() else "patchy"
    with StraightThrough():
        return "revivable" if _is_usable(_gradient(subject, images)) else "dead"


def has_graded_scores(subject: Subject, images: Tensor) -> bool:
    """Whether the scores tell more than the label does."""
    noisy = (images + 0.03 * torch.randn_like(images)).clamp(0, 1)
    before, after = (subject.in_batches(each, subject).sort(1).values for each in (images, noisy))
    return not torch.equal(before, after)


def _is_usable(gradient: Tensor) -> bool:
    return bool(gradient.nan_to_num().flatten(1).any(1).all())


def _gradient(subject: Subject, images: Tensor) -> Tensor:
    def of_lead(batch: Tensor) -> Tensor:
        with torch.enable_grad():
            scores = subject(batch.requires_grad_().clone())
            best = scores.topk(2, 1).values
            lead = (best[:, 0] - best[:, 1]).sum()
            return torch.autograd.grad(lead, batch, materialize_grads=True)[0]

    try:
        return subject.in_batches(images, of_lead)
    except RuntimeError:  # scores without a graph, or `.numpy()` on a tensor that has one
        return torch.zeros_like(images)
