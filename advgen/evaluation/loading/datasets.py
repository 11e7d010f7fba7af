"""The images and labels of a torch Dataset or DataLoader, or of a Hugging Face Dataset."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    default_collate,
)

from advgen.evaluation.errors import InputError
from advgen.evaluation.loading import images
from advgen.evaluation.loading.classes import in_model_order, with_classes
from advgen.evaluation.loading.columns import Data, OnDemand, Spool
from advgen.evaluation.loading.common import explained, some
from advgen.evaluation.loading.items import Key, chosen_keys, fields, require_no_labels_beside
from advgen.evaluation.loading.masks import Legend, require_same_view
from advgen.evaluation.loading.options import Options
from advgen.templates.blocks.model import borrowed

REPEATS = 16  # a coin-flip augmentation passes as many double reads once in 65,536 runs

Parts = Sequence[Any]  # an image, and its label if it has one, as the data set gives them


def is_dataset(source: Any) -> bool:
    """Whether it gives items one by one, as opposed to being an array of all images."""
    if isinstance(source, list | tuple):
        return bool(source) and isinstance(source[0], Mapping | Image.Image | tuple)
    return isinstance(source, Dataset | DataLoader | Mapping) or hasattr(source, "features")


def load_dataset(source: Any, options: Options) -> Data:
    if isinstance(source, Mapping):
        raise InputError(
            f"The data is a dictionary with the keys {some(list(source))}. Pass one split of a"
            " data set, such as dataset['test'], or pass the images as x and the labels as y."
        )
    notes = []
    if isinstance(source, DataLoader) and _only_batches(source):
        if source.drop_last or isinstance(source.sampler, RandomSampler):
            notes.append("The loader shuffles or drops images; all were used, in their own order.")
        source = source.dataset
    items = _Items(source, options)
    with borrowed(0):  # loaders and transforms draw from the caller's random state
        if isinstance(source, DataLoader | IterableDataset):
            data = items.spooled()
            notes.append(f"One pass over the data gave {len(data)} images.")
        else:
            data = items.indexed()
        if data.y is None and not options.unlabelled:
            require_no_labels_beside(source)
        return items.with_meaning(replace(data, class_names=options.class_names, notes=notes))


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


class _Items:
    """Turns the items of one data set into tensors. The first item decides how."""

    def __init__(self, source: Any, options: Options) -> None:
        self.source, self.options = source, options
        self.legend = Legend.of(options)
        self.keys: list[Key] = []
        self.first: Parts = ()
        self.shapes: list[tuple[int, ...]] = []
        self.reader = images.ImageReader()
        self.names: dict[str, int] = {}  # labels that are text, numbered as they appear

    def indexed(self) -> Data:
        with explained("Cannot count the items of the data set"):
            count = len(self.source)
        if not count:
            raise InputError("There are no images.")

        def parts(number: int) -> Parts:
            with explained(f"Cannot read item {number} of the data set"):
                return self._parts(self.source[number])

        def read(number: int) -> list[Tensor]:
            with explained(f"Cannot read item {number} of the data set"):
                return self._tensors(parts(number), number)

        self._prepare(parts(0), (parts(number)[0] for number in range(count)))
        _require_repeatable(read, count)
        x = OnDemand(count, lambda number: read(number)[0])
        return Data(x, OnDemand(count, lambda n: read(n)[1]) if len(self.keys) > 1 else None)

    def spooled(self) -> Data:
        """For a source that can be gone through only in order, and perhaps only once."""
        spools: list[Spool] = []
        count = 0
        with explained("Cannot go through the data"):
            for parts in self._unbatched():
                if not count:
                    self._prepare(parts, iter(parts[:1]))
                item = [part.numpy() for part in self._tensors(parts, count)]
                spools = spools or [Spool(part.shape, part.dtype) for part in item]
                for spool, part in zip(spools, item, strict=True):
                    spool.file.write(part.astype(spool.dtype, "C", "same_kind").tobytes())
                count += 1
        if not count:
            raise InputError("There are no images.")

        def column(spool: Spool) -> OnDemand:
            return OnDemand(count, lambda number: torch.from_numpy(spool[number]))

        return Data(column(spools[0]), column(spools[1]) if len(spools) > 1 else None)

    def with_meaning(self, data: Data) -> Data:
        """Turn the data set's own labels into indices of the model's classes."""
        if data.y is None:
            return data
        y, options = data.y, self.options
        if isinstance(self.first[1], str):
            numbers, names = y[:].tolist(), list(self.names)
            return with_classes(data, [names[each] for each in numbers], options)
        if isinstance(self.first[1], Image.Image):
            legend, data = self.legend.settled((y[n] for n in range(len(y))), data, options)
            if legend.ids == self.legend.ids:
                return data
            masks = OnDemand(len(y), lambda n: legend.labels(y[n].numpy(), f"of item {n}"))
            return replace(data, y=masks)
        own = _own_classes(self.source, self.keys[1])
        if not own or options.class_order or y[0].numel() > 1:
            return data
        if options.class_names:
            return in_model_order(data, own, options.class_names)
        return replace(data, class_names=own, has_own_order=True)

    def _parts(self, item: Any) -> Parts:
        parts = fields(item)
        self.keys = self.keys or chosen_keys(parts, self.options)
        return [parts[key] for key in self.keys]

    def _unbatched(self) -> Iterator[Parts]:
        is_loader = isinstance(self.source, DataLoader) and self.source.batch_sampler is not None
        for parts in map(self._parts, self.source):
            is_batch = isinstance(parts[0], list | tuple) or getattr(parts[0], "ndim", 0) == 4
            yield from zip(*parts, strict=True) if is_batch or is_loader else [parts]

    def _prepare(self, first: Parts, all_images: Iterator[Any]) -> None:
        self.first, image, options = first, first[0], self.options
        is_picture = isinstance(image, Image.Image)
        if is_picture and images.is_deep(image):
            bits = images.bit_depth(map(images.brightest, all_images), options.bit_depth)
        elif not is_picture and _on_cpu(image).dtype == torch.uint16:
            maxima = (int(_on_cpu(each).int().max()) for each in all_images)
            bits = images.bit_depth(maxima, options.bit_depth)
        else:
            bits = options.bit_depth or 16
        self.reader = images.ImageReader(bits=bits)
        if is_picture:
            is_grey, has_masks = images.is_grey(image), numpy.ndim(first[-1]) > 1 and len(first) > 1
            stays_grey = is_grey and images.takes_grey(options.model, image.size) is not False
            stated = images.reader_for(image, is_grey, bits, options, has_masks=has_masks)
            self.reader = stated or replace(self.reader, channels=1 if stays_grey else 3)

    def _tensors(self, parts: Parts, number: int) -> list[Tensor]:
        image = self._image(parts[0], f"item {number}")
        item = [image, *(self._label(label, parts[0], image, number) for label in parts[1:])]
        shapes = [tuple(part.shape) for part in item]
        self.shapes = self.shapes or shapes
        if shapes != self.shapes:
            raise InputError(
                f"Item {number} of the data set has the shapes {shapes}, but item 0 has"
                f" {self.shapes}. Resize them in the data set's transform. PIL images can also be"
                " resized with advgen.load_data(dataset, shape=(3, 224, 224))."
            )
        return item

    def _image(self, image: Any, name: str) -> Tensor:
        if isinstance(image, Image.Image):
            # Without a stated shape, colour is never turned into grey.
            reader = self.reader if images.is_grey(image) else replace(self.reader, channels=3)
            return reader.convert(image, name)
        pixels = _on_cpu(image)
        if pixels.dtype in (torch.uint8, torch.uint16):
            bits = 8 if pixels.dtype == torch.uint8 else self.reader.bits
            pixels = images.scaled(pixels, bits, name)
        if pixels.ndim == 3 and images.has_channels_last(pixels.shape, self.options):
            return pixels.movedim(2, 0).contiguous()
        return pixels[None] if pixels.ndim == 2 else pixels

    def _label(self, label: Any, stored: Any, image: Tensor, number: int) -> Tensor:
        if isinstance(label, str):
            return torch.tensor(self.names.setdefault(label, len(self.names)), device="cpu")
        name = f"of item {number}"
        if isinstance(label, Image.Image):
            size = stored.size[::-1] if isinstance(stored, Image.Image) else image.shape[1:]
            require_same_view(size, label.size[::-1], name)
            return self.legend.convert(label, name, image.shape[1:])
        # A mask that is already an array holds class indices, unless the user says otherwise.
        values = _on_cpu(label)
        return self.legend.labels(values.numpy(), name) if self.options.mask_ids else values


def _require_repeatable(read: Callable[[int], list[Tensor]], count: int) -> None:
    for number in range(REPEATS):
        one, other = read(number % count), read(number % count)
        if not all(a.allclose(b, 0, 0, equal_nan=True) for a, b in zip(one, other, strict=True)):
            raise InputError(
                f"Item {number % count} of the data set differs each time it is read. Take the"
                " random augmentation out of its transforms."
            )


def _on_cpu(values: Any) -> Tensor:
    values = numpy.array(values) if isinstance(values, numpy.ndarray) else values
    tensor = torch.as_tensor(values, device="cpu").detach()
    return tensor.float() if tensor.is_floating_point() else tensor


def _own_classes(source: Any, key: Key) -> list[str] | None:
    """The names behind the labels: those of a ClassLabel, or the `classes` of an ImageFolder."""
    while not hasattr(source, "classes") and hasattr(source, "dataset"):
        source = source.dataset
    if getattr(source, "target_transform", None) is not None:
        return None
    features = getattr(source, "features", None)
    feature = features.get(key) if isinstance(features, Mapping) else None
    names = getattr(feature, "names", None) or getattr(source, "classes", None)
    is_named = isinstance(names, list | tuple) and all(isinstance(each, str) for each in names)
    return list(names or ()) if is_named else None
