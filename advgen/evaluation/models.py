"""`load_model`: a model from a factory, a hub or a file."""

import importlib.util
import inspect
import os
import pkgutil
import re
import sys
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch import nn

from advgen.evaluation.errors import InputError
from advgen.evaluation.loading.common import existing_file, explained
from advgen.evaluation.loading.images import File
from advgen.evaluation.loading.models import hubs
from advgen.evaluation.loading.models.programs import Exported, Onnx, Scripted
from advgen.evaluation.loading.models.weights import (
    State,
    is_torchscript,
    load_weights,
    read_checkpoint,
    read_weights,
    require_trust,
)
from advgen.evaluation.loading.normalising import Normalised, Statistic, normalised
from advgen.templates.blocks.model import borrowed

__all__ = ["Normalised", "load_model", "normalised"]

HUBS = {"timm": hubs.from_timm, "torchvision": hubs.from_torchvision, "hf": hubs.from_hugging_face}
CHECKPOINTS = (".pt", ".pth", ".ckpt", ".bin", ".tar", ".safetensors")
FORMS = (
    "package.module:factory, path/to/file.py:factory, timm:NAME, torchvision:NAME, hf:NAME,"
    " FILE.pt2, FILE.onnx or a TorchScript file"
)


def load_model(
    name: File,
    device: str = "cpu",
    *,
    weights: File | None = None,
    mean: Statistic | None = None,
    std: Statistic | None = None,
    allow_code: bool = False,
    usual: tuple[Statistic | None, Statistic | None] = (None, None),
    victim: Any = None,
) -> Any:
    """Load a model that takes images in [0, 1].

    `mean` and `std` are the normalisation that the network expects; `usual` is the pair for a
    network that is given none and brings none. `allow_code` admits files that can run code when
    they are read. A factory with a parameter `model` is given the `victim`.
    """
    name = os.fspath(name)
    # A private seed, so that a factory without stored weights builds the same model every time.
    with explained(f"Cannot load {name}"), borrowed(0), torch.enable_grad():
        state = None if weights is None else read_weights(os.fspath(weights), allow_code)
        model = _network(name, state, device, allow_code, victim)
        if mean is None and std is None and not isinstance(model, Normalised):
            mean, std = usual
        model = normalised(model, mean, std)
        return model.to(device) if isinstance(model, nn.Module) else model


def _network(name: str, state: State | None, device: str, allow_code: bool, victim: Any) -> Any:
    hub, _, rest = name.partition(":")
    if hub in HUBS and rest:
        return HUBS[hub](rest, state)
    graph = re.fullmatch(r"(.*?\.onnx)(?::(.+))?", name, re.IGNORECASE)
    path = Path(graph[1] if graph else name)
    if not (graph or path.suffix.lower() in (".pt2", *CHECKPOINTS) or os.path.isfile(path)):
        model = _factory(name, victim)
        if state is not None:
            load_weights(model, state)
        return model
    if state is not None and path.suffix != ".py":
        raise InputError(f"{name} holds its own weights, so leave out --weights.")
    if graph:
        return Onnx(existing_file(path), device, graph[2])
    return _saved_model(path, device, allow_code)


def _saved_model(path: Path, device: str, allow_code: bool) -> nn.Module:
    if path.suffix.lower() == ".pt2":
        require_trust(existing_file(path), "a torch.export program", allow_code)
        return Exported(path, device)
    if is_torchscript(path):
        require_trust(path, "a TorchScript program", allow_code)
        return Scripted(path, device)
    if path.suffix.lower() not in CHECKPOINTS:
        raise _unknown_form(str(path))
    if path.is_file() and isinstance(content := read_checkpoint(path, allow_code), nn.Module):
        return content.eval()
    raise InputError(
        f"{path} is not a whole model. If it is a checkpoint, pass it as --weights, and name its"
        " architecture with --model, such as path/to/file.py:factory or timm:resnet50."
    )


def _unknown_form(name: str) -> InputError:
    return InputError(f"{name!r} does not name a model. A model is {FORMS}.")


def _factory(name: str, victim: Any) -> Any:
    place, _, attribute = name.rpartition(":")
    if not place or not attribute:
        raise _unknown_form(name)
    if place.endswith(".py"):
        found = attrgetter(attribute)(_import_file(existing_file(Path(place))))
    else:
        _search_first("")  # as `python -m` would
        found = pkgutil.resolve_name(name)
    with explained(f"Calling {name} without arguments failed"):
        if isinstance(found, nn.Module):
            return found
        takes_victim = victim is not None and "model" in inspect.signature(found).parameters
        model = found(model=victim) if takes_victim else found()
    if not callable(model):
        raise InputError(f"{name} returns {type(model).__name__}, not a model.")
    return model


def _import_file(path: Path) -> Any:
    _search_first(str(path.resolve().parent))  # as `python FILE` would
    # Not under its bare name, which might be that of an installed package.
    spec = importlib.util.spec_from_file_location(f"advgen_model_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _search_first(folder: str) -> None:
    if sys.path[:1] != [folder]:
        sys.path.insert(0, folder)
