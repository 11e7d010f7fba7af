"""Finding the class scores, or the labels, among all that a model returns."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from advgen.evaluation.errors import InputError


def scores_in(output: Any, images: Tensor) -> Tensor:
    """As `prediction_in`, with a single logit paired with zero."""
    found = prediction_in(output, images)
    is_single = found.is_floating_point() and found.shape[1] == 1
    return torch.cat([torch.zeros_like(found), found], 1) if is_single else found


def prediction_in(output: Any, images: Tensor) -> Tensor:
    """Float32 scores or int64 labels, as (N, values) or as maps (N, values, H, W)."""
    found = tensor_in(output)
    if found.is_quantized:
        found = found.dequantize()
    if len(images) == 1 and found.shape[:1] != (1,):  # `squeeze()` also drops a batch of one
        found = found[None]
    if not found.ndim or len(found) != len(images) or found.ndim > 4:
        raise InputError(f"the model turns {len(images)} images into shape {tuple(found.shape)}")
    found = _in_standard_shape(found, *images.shape[2:])
    if found.is_floating_point():
        return found.float()
    if found.shape[1] > 1:
        raise InputError(
            f"the model returns {found.shape[1]} integers for each image or pixel, which may be"
            " scores or several labels: return scores as floats, or one label"
        )
    return found.long()


def _in_standard_shape(found: Tensor, height: int, width: int) -> Tensor:
    sides = [side for side in found.shape[1:] if side > 1]
    if len(sides) < 2 and (found.ndim < 3 or found.shape[-2:] != (height, width) or not sides):
        return found.reshape(len(found), -1)
    if found.ndim == 4:
        is_channels_last = found.shape[1:3] == (height, width) != found.shape[2:]
        return found.movedim(3, 1) if is_channels_last else found
    rows, columns = found.shape[1:]
    keeps_aspect = abs(rows * width - columns * height) <= max(height, width)
    if rows != columns and not keeps_aspect:
        raise InputError(
            f"the model returns shape {tuple(found.shape)} for images of {height}x{width}, which is"
            " neither class scores (N, classes) nor a map of the image. If it holds scores for"
            " several crops or tokens, combine them in the model"
        )
    return found[:, None]


def tensor_in(output: Any) -> Tensor:
    """The one tensor that holds the prediction, in the shape that the model gave it."""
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
        return tensor_in(output[keys[0]])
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
