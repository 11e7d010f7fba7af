"""Looking at a model before the run, for what would make an attack fail without a sign."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch import Tensor

from advgen.evaluation.checks import Check
from advgen.evaluation.errors import InputError
from advgen.evaluation.tasks.registry import task_of, tasks
from advgen.evaluation.verify.adapter import ModelAdapter
from advgen.evaluation.verify.operations import Operations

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
        with Operations() as operations:
            output, *_ = model.map_batches(images, model.output)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise InputError(
            f"the model fails on images of shape {tuple(images.shape)}: {error}"
        ) from error
    draws = _random_state() != before
    shown, model.operations = images[: model.batch_size], frozenset(operations.called)
    task = task_of(output, shown)
    model.reader = reader = tasks()[task].reader_for(model, output, shown, survey, is_white_box)
    is_dynamic = any(name.endswith("_dynamic") for name in model.operations)
    if is_dynamic:
        model.batch_size = 1
    is_random, depends_on_batch = _unsteadiness(model, images, draws)
    checks = [] if is_random else [_steadiness(depends_on_batch, is_dynamic)]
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


def _steadiness(depends_on_batch: bool, is_dynamic: bool) -> Check:
    if is_dynamic and not depends_on_batch:
        detail = (
            "Dynamic quantisation takes its ranges from the whole batch, so each verdict comes from"
            " a pass with that image alone."
        )
        return Check("steady outputs", "remedied", detail)
    if not depends_on_batch:
        return Check("steady outputs", "passed", "The same image gives the same output.")
    return Check(
        "steady outputs",
        "failed",
        "The output for an image depends on the others in its batch, as with a BatchNorm that"
        " keeps no running statistics. The figures hold for these batches only.",
    )


def has_graded_scores(model: ModelAdapter, images: Tensor) -> bool:
    """Whether the scores tell more than the label does."""
    if not model.reader.has_scores:
        return False
    noisy = (images + 0.03 * torch.randn_like(images)).clamp(0, 1)
    before, after = (
        model.in_batches(each, model.scores).sort(1).values for each in (images, noisy)
    )
    return not torch.equal(before, after)
