"""The model under test, read with code that shares nothing with the attacks."""

from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from advgen.evaluation.errors import InputError

NO_LABEL = -2  # predicted where the scores are NaN; never a success
UNSEEN = -3  # a pixel that a warp or a view leaves out; it counts for nothing
DETECTED = -4  # all of an image on which a detector fires; never a success, and never a mistake


class Subject(nn.Module):
    """Calls the user's model, as given, and counts the images that pass through it.

    Called, it gives scores in the form that suits attacks; `answer` gives them untouched.
    """

    def __init__(self, model: Any, on_passes: Callable[[int], None] = lambda count: None) -> None:
        super().__init__()
        if not callable(model):
            raise InputError(f"the model must be callable, not {type(model).__name__}")
        self.model, self.on_passes = model, on_passes
        self.gives_probabilities = False
        self.temperature = 1.0
        self.passes = 0
        self.batch_size: int | None = None

    def placed(self, images: Tensor) -> Tensor:
        tensors = chain(self.parameters(), self.buffers())
        like = next((each for each in tensors if each.is_floating_point()), images)
        return images.to(like.device, like.dtype)

    def answer(self, images: Tensor) -> Tensor:
        """Float scores (N, classes, ...), or integer labels from a model that gives only those."""
        output = unwrap(self.model(self.placed(images)), images)
        passes = len(images) * (1 + images.requires_grad)
        self.passes += passes
        self.on_passes(passes)
        return output

    def forward(self, images: Tensor) -> Tensor:
        output = self.answer(images)
        if self.gives_probabilities:
            output = (output + 1e-38).log()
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
    if isinstance(first, Mapping) and {"boxes", "pred_boxes"} & first.keys():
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
        return first
    try:
        return torch.as_tensor(output, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"the model returns {type(output).__name__}, not scores") from error
