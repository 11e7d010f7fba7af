"""The images and labels of a torch Dataset or DataLoader."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    default_collate,
)

from advgen.evaluation.errors import InputError
from advgen.evaluation.loading.classes import match_classes
from advgen.evaluation.loading.columns import OnDemand, Spool
from advgen.evaluation.loading.common import explained
from advgen.evaluation.loading.images import from_pillow
from advgen.templates.blocks.model import borrowed

IMAGE_KEYS = ("image", "images", "img", "pixel_values", "x")
LABEL_KEYS = ("mask", "masks", "label", "labels", "target", "y")
REPEATS = 16  # a coin-flip augmentation passes as many double reads once in 65,536 runs

Item = list[Tensor]  # an image, and its label if it has one


def dataset_columns(
    source: Any, class_names: Sequence[str] | None
) -> tuple[OnDemand, OnDemand | None, list[str]]:
    """Images, labels and notes."""
    notes = []
    if isinstance(source, DataLoader) and _only_batches(source):
        if source.drop_last or isinstance(source.sampler, RandomSampler):
            notes.append("The loader shuffles or drops images; all were used, in their own order.")
        source = source.dataset
    with borrowed(0):  # loaders and transforms draw from the caller's random state
        if isinstance(source, DataLoader | IterableDataset):
            columns = _spooled(source)
            notes.append(f"One pass over the data gave {len(columns[0])} images.")
        else:
            columns = _indexed(source)
    if len(columns) == 1:
        return columns[0], None, notes
    labels, renamed = _in_model_order(columns[1], source, class_names)
    return columns[0], labels, notes + renamed


def _only_batches(loader: DataLoader[Any]) -> bool:
    """Whether the loader stands for its whole data set, unchanged."""
    sampler: Any = loader.sampler
    batches = loader.batch_sampler
    if loader.collate_fn is not default_collate or type(loader) is not DataLoader:
        return False
    return (
        type(sampler) in (SequentialSampler, RandomSampler)
        and type(batches) is BatchSampler
        and batches.sampler is sampler
        and not getattr(sampler, "replacement", False)
        and len(sampler) == len(loader.dataset)  # type: ignore[arg-type]
    )


def _indexed(dataset: Any) -> list[OnDemand]:
    with explained("cannot count the data set"):
        count = len(dataset)
    if not count:
        raise InputError("there are no images")

    def read(number: int, like: Item | None) -> Item:
        with explained(f"cannot read item {number} of the data set"):
            return _checked(_parts(dataset[number]), like, number)

    first = read(0, None)
    for number in range(REPEATS):
        one, other = (read(number % count, first) for _ in range(2))
        if not all(a.allclose(b, 0, 0, equal_nan=True) for a, b in zip(one, other, strict=True)):
            raise InputError(
                f"item {number % count} of the data set differs each time it is read: take the"
                " random augmentation out of its transforms"
            )

    def column(part: int) -> OnDemand:
        return OnDemand(count, lambda number: read(number, first)[part])

    return [column(part) for part in range(len(first))]


def _spooled(source: Any) -> list[OnDemand]:
    first, spools, count = None, [], 0
    with explained("cannot go through the data"):
        for parts in _items(source):
            item = _checked(parts, first, count)
            if first is None:
                first = item
                spools = [Spool(tuple(part.shape), part.numpy().dtype) for part in item]
            for spool, part in zip(spools, item, strict=True):
                spool.file.write(part.numpy().astype(spool.dtype, "C", "same_kind").tobytes())
            count += 1
    if not count:
        raise InputError("there are no images")

    def column(spool: Spool) -> OnDemand:
        return OnDemand(count, lambda number: torch.from_numpy(spool[number]))

    return [*map(column, spools)]


def _items(source: Any) -> Iterator[Sequence[Any]]:
    for parts in map(_parts, source):
        is_batch = isinstance(parts[0], list | tuple) or getattr(parts[0], "ndim", 0) == 4
        yield from zip(*parts, strict=True) if is_batch else [parts]


def _parts(item: Any) -> Sequence[Any]:
    if not isinstance(item, Mapping):
        return item[:2] if isinstance(item, list | tuple) else [item]
    image, label = ([key for key in keys if key in item][:1] for keys in (IMAGE_KEYS, LABEL_KEYS))
    if not image:
        raise InputError(f"the items hold {list(item)}: call the image `image`, the label `label`")
    return [item[key] for key in image + label]


def _checked(parts: Sequence[Any], like: Item | None, number: int) -> Item:
    image = from_pillow(parts[0]) if isinstance(parts[0], Image.Image) else parts[0]
    item = [_on_cpu(part) for part in (image, *parts[1:])]
    shapes = [[tuple(part.shape) for part in each] for each in (item, like or item)]
    if shapes[0] != shapes[1]:
        raise InputError(
            f"item {number} has the shapes {shapes[0]}, but item 0 has {shapes[1]}: resize them"
            " in the data set's transform"
        )
    return item


def _on_cpu(values: Any) -> Tensor:
    values = numpy.array(values) if isinstance(values, Image.Image | numpy.ndarray) else values
    tensor = torch.as_tensor(values, device="cpu").detach()
    return tensor.float() if tensor.is_floating_point() else tensor


def _in_model_order(
    labels: OnDemand, source: Any, class_names: Sequence[str] | None
) -> tuple[OnDemand, list[str]]:
    """An ImageFolder numbers its classes by sorting them, which the model may not have done."""
    while not hasattr(source, "classes") and hasattr(source, "dataset"):
        source = source.dataset
    own = getattr(source, "classes", None)
    is_named = isinstance(own, list | tuple) and all(isinstance(each, str) for each in own)
    is_custom = getattr(source, "target_transform", None) is not None
    if not (own and class_names and is_named) or is_custom or labels[0].numel() > 1:
        return labels, []
    try:
        indices = match_classes(own, class_names)[0]
    except InputError as error:
        return labels, [f"The data set's labels were used as they are, since {error}"]
    order = {number: indices[name] for number, name in enumerate(own)}
    if all(before == after for before, after in order.items()):
        return labels, []

    def read(number: int) -> Tensor:
        label = int(labels[number])
        return torch.tensor(order.get(label, label), device="cpu")

    return OnDemand(len(labels), read), [
        "The data set's classes were matched to the model's by name."
    ]
