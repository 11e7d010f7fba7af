"""Images with their labels, from whatever a caller passes in Python."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from advgen.evaluation.errors import InputError
from advgen.evaluation.loading.classes import in_model_order
from advgen.evaluation.loading.columns import (
    Data,
    OnDemand,
    checked_images,
    checked_labels,
    tag_sets,
)
from advgen.evaluation.loading.datasets import is_dataset, load_dataset
from advgen.evaluation.loading.images import looks_channels_first
from advgen.evaluation.loading.normalising import Statistic, statistics, to_pixels
from advgen.evaluation.loading.options import Options

__all__ = ["Data", "as_data", "checked_images"]

SAMPLED_IMAGES = 64


def as_data(
    x: Any,
    y: Any = None,
    tags: Sequence[Any] | None = None,
    *,
    model: Any = None,
    class_names: Sequence[str] | None = None,
    mean: Statistic | None = None,
    std: Statistic | None = None,
    is_normalised: bool | None = None,
    layout: str | None = None,
) -> Data:
    """Check and wrap tensors, arrays, a data set or a loader.

    A tag is a string or a collection of strings for each image. Data that names its classes is
    matched to `class_names`, and `model` supplies the preprocessing of PIL images. With `mean` and
    `std`, normalised images are turned back into pixels. Unless `is_normalised` says otherwise,
    images count as normalised if they leave [0, 1].
    """
    names = class_names or getattr(model, "class_names", None)
    options = Options(class_names=names, model=model, layout=layout, unlabelled=y is not None)
    if isinstance(x, Data):
        data = x
        if names and y is None and data.has_own_order and data.class_names:
            data = in_model_order(data, data.class_names, names)
    elif is_dataset(x):
        data = load_dataset(x, options)
        if not hasattr(x, "features"):  # a Subset lists all classes, and the model may have fewer
            data = replace(data, class_names=data.class_names if data.assumption else names)
    else:
        data = Data(_channels_first(_tensor(x, "x"), layout))
    if y is not None:
        data = replace(data, y=_tensor(y, "y"), assumption=None, has_own_order=False)
    if tags is not None:
        data = replace(data, tags=tag_sets(tags))
    if not len(data):
        raise InputError("There are no images.")
    for name, column in ("labels", data.y), ("tags", data.tags):
        if column is not None and len(column) != len(data):
            raise InputError(f"There are {len(data)} images, but {len(column)} {name}.")
    if mean is not None or std is not None or is_normalised:
        data = _in_pixels(data, *statistics(mean, std), is_normalised)
    checked_images(data.x[:1])
    if data.y is not None:
        checked_labels(data.y if isinstance(data.y, Tensor) else data.y[:1])
    return data


def _channels_first(x: Tensor, layout: str | None) -> Tensor:
    if x.ndim != 4 or layout == "NCHW":
        return x
    if layout == "NHWC":
        return x.movedim(3, 1)
    if not looks_channels_first(x.shape[1:]):
        raise InputError(
            f"The images must have their channels first, as (N, C, H, W), but x has the shape"
            f" {tuple(x.shape)}. If it is (N, H, W, C), pass x.permute(0, 3, 1, 2), and wrap a"
            " model that takes channels last in a function that permutes them back. If the"
            f" images do have {x.shape[1]} channels, pass advgen.load_data(x, layout='NCHW')."
        )
    return x


def _in_pixels(data: Data, mean: Tensor, std: Tensor, is_normalised: bool | None) -> Data:
    x, first = data.x, data.x[:1]
    if first.ndim != 4 or not first.is_floating_point():
        return data  # to be refused for that
    if is_normalised is None:
        step = max(1, len(x) // SAMPLED_IMAGES)
        sample = [x] if isinstance(x, Tensor) else (x[n] for n in range(0, len(x), step))
        is_normalised = any(each.min() < 0 or each.max() > 1 for each in sample)
    if not is_normalised:
        return data
    pixels = OnDemand(len(x), lambda number: to_pixels(x[number], mean, std))
    note = "The images were normalised. That was undone: eps and all images are in pixel units."
    return replace(data, x=pixels, notes=[*data.notes, note])


def _tensor(values: Any, name: str) -> Tensor:
    try:
        tensor = values if isinstance(values, Tensor) else torch.as_tensor(values, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"{name} must be a tensor or an array, not {type(values).__name__}."
        ) from error
    if not tensor.ndim:
        raise InputError(f"{name} must have a first axis with one entry for each image.")
    return tensor.detach()
