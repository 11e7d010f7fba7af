"""Looking at a model before the run, for what would make an attack fail without a sign."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy
import torch
from torch import Tensor

from advgen.evaluation.checks import Check
from advgen.evaluation.errors import InputError
from advgen.evaluation.tasks.registry import task_of, tasks
from advgen.evaluation.verify.adapter import ModelAdapter, blaming_the_model
from advgen.templates.blocks.outputs import StraightThrough

Gradients = Literal["alive", "patchy", "revivable", "dead"]

# A model may draw once for each call, and mostly draw the same. These many calls look for that.
CALLS_IF_SUSPECT = 200
FEWEST_CALLS, MOST_CALLS, CALLED_PIXELS = 3, 16, 2**18
ROUNDING = 1e-4  # of the output's range: some kernels differ by that from one call to the next


@dataclass(frozen=True)
class Traits:
    task: str
    classes: int | None
    has_scores: bool
    is_random: bool
    checks: tuple[Check, ...] = ()


def probe(
    model: ModelAdapter, images: Tensor, survey: Callable[[], Tensor], is_white_box: bool
) -> Traits:
    """Also gives the adapter its reader. `survey` loads more images, if these leave a doubt."""
    before = _random_state()
    try:
        output, *_ = model.map_batches(images, model.output)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise InputError(
            f"the model fails on images of shape {tuple(images.shape)}: {error}"
        ) from error
    draws = _random_state() != before
    shown = images[: model.batch_size]
    task = task_of(output, shown)
    model.reader = reader = tasks()[task].reader_for(model, output, shown, survey, is_white_box)
    is_random, depends_on_batch = _unsteadiness(model, images, draws)
    checks = [] if is_random else [_steadiness(depends_on_batch)]
    return Traits(task, reader.classes, reader.has_scores, is_random, (*checks, *reader.checks()))


def _random_state() -> Any:
    """Of the global generators. A model may have one of its own, which this does not see."""
    states = [torch.get_rng_state()]
    if torch.cuda.is_initialized():
        states += torch.cuda.get_rng_state_all()
    numpy_state: Any = numpy.random.get_state()
    return [each.tolist() for each in (*states, numpy_state[1])], numpy_state[2], random.getstate()


def _unsteadiness(model: ModelAdapter, images: Tensor, draws: bool) -> tuple[bool, bool]:
    """Whether the output is random, and else whether it depends on the rest of the batch."""
    first = model.in_batches(images, model.read)
    values = first.double().nan_to_num(0, 0, 0)
    tolerance = ROUNDING * float(values.max() - values.min()) * first.is_floating_point()

    def differs(batch: Tensor, rows: slice) -> bool:
        again = model.in_batches(batch, model.read).double().nan_to_num(0, 0, 0)
        return bool((values - again)[rows].abs().max() > tolerance)

    among_others = differs(torch.cat([images[:1], 1 - images[1:]]), slice(1))
    affordable = CALLED_PIXELS // images[:, 0].numel()
    calls = min(max(affordable, FEWEST_CALLS), MOST_CALLS)
    calls = CALLS_IF_SUSPECT if draws or among_others else calls
    is_random = any(differs(images, slice(None)) for _ in range(calls))
    # Labels change only near a boundary, so that these stayed the same says little.
    return is_random or (draws and not model.reader.has_scores), among_others


def _steadiness(depends_on_batch: bool) -> Check:
    if not depends_on_batch:
        return Check("steady outputs", "passed", "The same image gives the same output.")
    return Check(
        "steady outputs",
        "failed",
        "The output for an image depends on the others in its batch, as with a BatchNorm that"
        " keeps no running statistics. The figures hold for these batches only.",
    )


def gradient_health(model: ModelAdapter, images: Tensor) -> Gradients:
    """Patchy gradients are usable, but NaN or infinite in places."""
    gradient = _gradient(model, images)
    if _is_usable(gradient):
        return "alive" if gradient.isfinite().all() else "patchy"
    with StraightThrough():
        return "revivable" if _is_usable(_gradient(model, images)) else "dead"


def has_graded_scores(model: ModelAdapter, images: Tensor) -> bool:
    """Whether the scores tell more than the label does."""
    noisy = (images + 0.03 * torch.randn_like(images)).clamp(0, 1)
    before, after = (model.in_batches(each, model).sort(1).values for each in (images, noisy))
    return not torch.equal(before, after)


def _is_usable(gradient: Tensor) -> bool:
    return bool(gradient.nan_to_num().flatten(1).any(1).all())


def _gradient(model: ModelAdapter, images: Tensor) -> Tensor:
    """Zero if the model has no derivative. Any other failure is an error of its own."""

    def of_confidence(batch: Tensor) -> Tensor:
        with torch.enable_grad():
            confidence = model.reader.confidence(model(batch.requires_grad_().clone()))
            if not confidence.requires_grad:
                return torch.zeros_like(batch)
            with blaming_the_model(" in its backward pass"):
                return torch.autograd.grad(confidence, batch, materialize_grads=True)[0]

    try:
        return model.in_batches(images, of_confidence)
    except RuntimeError as error:
        if _means_no_derivative(error):
            return torch.zeros_like(images)
        raise


def _means_no_derivative(error: RuntimeError) -> bool:
    """As torch words it for `.numpy()` or `out=` on a graph, and for an operator without one."""
    signs = "requires grad", "require grad", "derivative for", "no autograd formula"
    return isinstance(error, NotImplementedError) or any(each in str(error) for each in signs)
