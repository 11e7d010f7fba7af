"""The model under test, read with code that shares nothing with the attacks."""

from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from advgen.evaluation.errors import InputError

NO_LABEL = -2  # predicted where the scores are NaN; never a success
UNSEEN = -3  # a pixel that a warp or a view leaves out; it counts for nothing
DETECTED = -4  # all of an image on which a detector fires; never a success, and never a mistake
_OUT_OF_MEMORY = "out of memory", "can't allocate memory", "failed to allocate memory"


class Meter:
    """Counts passes. A tuned copy of a subject counts on the same meter."""

    def __init__(self, on_passes: Callable[[int], None]) -> None:
        self.passes, self.on_passes = 0, on_passes

    def add(self, passes: int) -> None:
        self.passes += passes
        self.on_passes(passes)

    def __deepcopy__(self, memo: Any) -> "Meter":
        return self


class Squashing(TorchFunctionMode):
    """Remembers the last softmax or sigmoid, so that the logits behind it can be had."""

    last: tuple[Tensor, Tensor] | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if getattr(func, "__name__", "") in ("softmax", "sigmoid") and args:
            self.last = args[0], result
        return result

    def logits_behind(self, output: Tensor) -> Tensor | None:
        if self.last and self.last[1].numel() == output.numel():
            logits, squashed = (each.reshape(output.shape) for each in self.last)
            return logits if torch.equal(squashed, output) else None
        return None


class Subject(nn.Module):
    """Calls the user's model, as given, and counts the images that pass through it.

    Called, it gives scores in the form that suits attacks; `answer` gives them untouched.
    """

    def __init__(self, model: Any, on_passes: Callable[[int], None] = lambda count: None) -> None:
        super().__init__()
        if not callable(model):
            raise InputError(f"the model must be callable, not {type(model).__name__}")
        self.model, self.meter = model, Meter(on_passes)
        self.gives_probabilities = False
        self.gives_one_probability = False  # that of class 1, from a sigmoid
        self.shows_logits = False  # to a white-box adversary, whom no last softmax would stop
        self.temperature = 1.0
        self.batch_size: int | None = None

    def placed(self, images: Tensor) -> Tensor:
        tensors = chain(self.parameters(), self.buffers())
        like = next((each for each in tensors if each.is_floating_point()), images)
        return images.to(like.device, like.dtype)

    def output(self, images: Tensor) -> Tensor:
        """The one tensor that holds the prediction, as the model gives it."""
        try:
            output = self.model(self.placed(images))
        except Exception as error:
            words = str(error).lower()
            if isinstance(error, MemoryError) or any(each in words for each in _OUT_OF_MEMORY):
                shortage = torch.OutOfMemoryError(str(error))  # the one that shrinks a batch
                shortage.add_note("The model runs out of memory even on one image:")
                raise shortage from error
            error.add_note(f"The model raised {type(error).__name__}:")
            raise
        self.meter.add(len(images) * (1 + images.requires_grad))
        return _find_tensor(output, len(images))

    def answer(self, images: Tensor) -> Tensor:
        """Float scores (N, classes, ...), or integer labels from a model that gives only those."""
        scores = unwrap(self.output(images), images)
        if self.gives_one_probability:
            return torch.cat([1 - scores[:, 1:], scores[:, 1:]], 1)
        return scores

    def logits(self, images: Tensor) -> Tensor | None:
        """What a last softmax or sigmoid was given, if the model ends in one."""
        with Squashing() as squashing:
            output = self.output(images)
        logits = squashing.logits_behind(output)
        return None if logits is None else unwrap(logits, images)

    def forward(self, images: Tensor) -> Tensor:
        output = self.logits(images) if self.shows_logits else None
        if output is None:
            output = self.answer(images)
            output = (output + 1e-38).log() if self.gives_probabilities else output
        return output if self.temperature == 1 else output / self.temperature

    def in_batches(self, images: Tensor, work: Callable[[Tensor], Tensor]) -> Tensor:
        size = self.batch_size or 1 + 2**19 // images[0, 0].numel()
        while True:
            try:
                # A copy, because some models normalise their input in place.
                return torch.cat([work(batch.clone()).cpu() for batch in images.split(size)])
            except torch.OutOfMemoryError:
                self.batch_size = size = min(size, len(images)) // 2
                if not size:
                    raise

    def predict(self, images: Tensor) -> Tensor:
        """Labels (N, H, W) on the CPU; a classifier's are (N, 1, 1)."""
        return self.in_batches(images, lambda batch: _labels(self.answer(batch), batch))


def _labels(output: Tensor, images: Tensor) -> Tensor:
    if not output.is_floating_point():
        return output.long().reshape(
            len(output), *(output.shape[-2:] if output.ndim > 2 else (1, 1))
        )
    if output.ndim == 2:
        output = output[:, :, None, None]
    elif output.shape[2:] != images.shape[2:]:
        output = functional.interpolate(output, images.shape[2:], mode="bilinear")
    top = output.max(1)
    return top.indices.masked_fill(top.values.isnan(), NO_LABEL)


def unwrap(output: Any, images: Tensor) -> Tensor:
    """The one tensor that holds the prediction, with a lone logit paired with zero."""
    found = _find_tensor(output, len(images))
    if not found.ndim or len(found) != len(images) or found.ndim > 4:
        raise InputError(f"the model turns {len(images)} images into shape {tuple(found.shape)}")
    if not found.is_floating_point():
        return found
    found = found.float() if found.ndim in (2, 4) else found.float()[:, None]
    found = found.flatten(1) if found.shape[2:] == (1, 1) else found
    return found if found.shape[1] > 1 else torch.cat([torch.zeros_like(found), found], 1)


def _find_tensor(output: Any, count: int) -> Tensor:
    first = output[0] if isinstance(output, list | tuple) and output else output
    fields = first.keys() if isinstance(first, Mapping) else getattr(first, "__dict__", {}).keys()
    if {"boxes", "pred_boxes"} & fields:
        raise InputError("this is a detection model; advgen attacks classifiers and segmenters")
    if isinstance(output, Tensor):
        return output
    if isinstance(logits := getattr(output, "logits", None), Tensor):
        return logits
    if isinstance(output, Mapping):
        keys = [key for key in ("logits", "out") if key in output][:1] or list(output)
        if len(keys) != 1:
            raise InputError(f"the model returns {keys}: call its scores `logits` or `out`")
        return _find_tensor(output[keys[0]], count)
    if isinstance(output, list | tuple) and isinstance(first, Tensor) and first.ndim:
        if len(shapes := _score_shapes(output)) > 1:
            raise InputError(
                f"the model returns tensors of the shapes {shapes}, and any might be its scores:"
                " return those alone, or in a dict as `logits`"
            )
        return first
    try:
        return torch.as_tensor(output, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"the model returns {type(output).__name__}, not scores") from error


def _score_shapes(output: Sequence[Any]) -> list[tuple[int, ...]]:
    """Those that are as likely to be scores as the first. Features are wider than scores."""
    shapes = [
        tuple(each.shape[1:]) for each in output if isinstance(each, Tensor) and each.ndim > 1
    ]
    if output[0].ndim != 2 or not output[0].is_floating_point():
        return shapes[:1]
    return shapes[:1] + [each for each in shapes[1:] if len(each) == 1 and (1,) < each < shapes[0]]
