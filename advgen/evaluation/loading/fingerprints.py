"""Digests that tell whether a run is being resumed with the same model and data."""

import functools
import hashlib
import inspect
from collections.abc import Iterable, Iterator
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from advgen.evaluation.loading.columns import Data

SEARCH_DEPTH = 4


def model_fingerprint(model: Any) -> str:
    """Of weights, buffers, normalisation and kinds of layer; the same on every device.

    A plain callable is known by its name and by the modules and arrays that it holds.
    """
    return _digest(_model_parts(model, SEARCH_DEPTH))


def data_fingerprint(data: Data) -> str:
    """Of the pixels as the model gets them, the labels, names and tags, in their order.

    It reads every image, so it also finds any file that is damaged past its header.
    """
    return _digest(_data_parts(data))


def _data_parts(data: Data) -> Iterator[Any]:
    for index in data.shards():
        images, labels = data.images(index), data.labels(index)
        for row, number in enumerate(index.tolist()):
            yield images[row]
            yield None if labels is None else labels[row]
            yield data.names[number] if data.names else None
            yield sorted(data.tags[number]) if data.tags else None


def _model_parts(thing: Any, depth: int) -> Iterator[Any]:
    if isinstance(thing, Tensor | numpy.ndarray):
        yield thing
    elif isinstance(thing, nn.Module):
        for name, value in (thing.state_dict() | dict(thing.named_buffers())).items():
            yield from (name, value)
        for module in thing.modules():
            yield type(module).__name__
            # Normalised keeps these outside the state when it wraps a plain callable.
            for name in "mean", "std", "network":
                yield from _model_parts(vars(module).get(name), depth - 1)
    elif depth > 0:
        if inspect.isroutine(thing):
            yield thing.__qualname__
        for each in _held_by(thing):
            yield from _model_parts(each, depth - 1)


def modules_in(thing: Any, depth: int = SEARCH_DEPTH) -> list[nn.Module]:
    """The module itself, or those that a plain callable holds."""
    if isinstance(thing, nn.Module):
        return [thing]
    return [found for each in _held_by(thing) if depth for found in modules_in(each, depth - 1)]


def _held_by(thing: Any) -> Iterable[Any]:
    if isinstance(thing, functools.partial):
        return thing.func, *thing.args, *thing.keywords.values()
    if inspect.ismethod(thing):
        return [thing.__self__]
    if inspect.isfunction(thing):
        seen = inspect.getclosurevars(thing)
        named = sorted({**seen.globals, **seen.nonlocals}.items())
        return *(value for _, value in named), *(thing.__defaults__ or ())
    if isinstance(thing, list | tuple):
        return [each for each in thing if isinstance(each, nn.Module)]
    is_instance = callable(thing) and not inspect.isclass(thing)
    return getattr(thing, "__dict__", {}).values() if is_instance else ()


def _digest(parts: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, Tensor):
            values = part.dequantize() if part.is_quantized else part.detach().to_dense()
            digest.update(f"{part.dtype}{tuple(part.shape)}".encode())
            digest.update(values.cpu().flatten().contiguous().view(torch.uint8).numpy().data)
        elif isinstance(part, numpy.ndarray):
            digest.update(f"{part.dtype}{part.shape}".encode() + part.tobytes())
        elif isinstance(part, tuple):  # the packed weights of a quantised layer
            digest.update(_digest(part).encode())
        else:
            digest.update(ascii(part).encode() + b"\n")
    return digest.hexdigest()
