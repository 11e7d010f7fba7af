"""Models by name: a factory, a hub's model, or a file."""

import importlib.util
import inspect
import pkgutil
import sys
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch import nn

from advgen.evaluation.errors import InputError
from advgen.evaluation.loading import hubs
from advgen.evaluation.loading.common import existing_file, explained
from advgen.evaluation.loading.images import File
from advgen.evaluation.loading.normalising import Normalised, Statistic, normalised
from advgen.evaluation.loading.programs import Exported, Onnx
from advgen.evaluation.loading.weights import load_weights, read_weights
from advgen.templates.blocks.model import borrowed

__all__ = ["Normalised", "load_model", "normalised"]

HUBS = {"timm": hubs.from_timm, "torchvision": hubs.from_torchvision, "hf": hubs.from_hugging_face}
CHECKPOINTS = (".pt", ".pth", ".ckpt", ".bin", ".tar", ".safetensors")
FORMS = (
    "package.module:factory, path/to/file.py:factory, timm:NAME, torchvision:NAME, hf:NAME,"
    " FILE.pt2 or FILE.onnx"
)


def load_model(
    name: str,
    device: str = "cpu",
    *,
    weights: File | None = None,
    mean: Statistic | None = None,
    std: Statistic | None = None,
    allow_code: bool = False,
    usual: tuple[Statistic | None, Statistic | None] = (None, None),
    victim: Any = None,
) -> Any:
    """A model that takes images in [0, 1]; `mean` and `std` are what the network expects applied.

    `allow_code` admits files that can run code when they are read: programs and full pickles.
    `usual` is the mean and std for a network that brings none of its own. A factory with a
    parameter `model` is given the `victim`.
    """
    hub, _, rest = name.partition(":")
    suffix = Path(name).suffix.lower()
    # A private seed, so that a factory without stored weights builds the same model every time.
    with explained(f"cannot load {name}"), borrowed(0), torch.enable_grad():
        state = None if weights is None else read_weights(Path(weights), allow_code)
        if hub in HUBS and rest:
            model: Any = HUBS[hub](rest, state)
        elif suffix in (".pt2", ".onnx"):
            if state is not None:
                raise InputError(f"{name} holds its own weights, so it takes no others")
            model = _program(existing_file(Path(name)), device, allow_code)
        elif suffix in CHECKPOINTS:
            raise InputError(
                f"{name} is a checkpoint: give it as --weights, and its architecture as the"
                " model, such as path/to/file.py:factory or timm:resnet50"
            )
        else:
            model = _factory(name, victim)
            if state is not None:
                load_weights(model, state)
        if mean is None and std is None and not isinstance(model, Normalised):
            mean, std = usual
        model = normalised(model, mean, std)
        return model.to(device) if isinstance(model, nn.Module) else model


def _program(path: Path, device: str, allow_code: bool) -> nn.Module:
    if path.suffix.lower() == ".onnx":
        return Onnx(path, device)
    if not allow_code:
        raise InputError(
            f"loading the torch.export program {path} can run code: pass --allow-code if you"
            " trust the file"
        )
    return Exported(path, device)


def _factory(name: str, victim: Any) -> Any:
    place, _, attribute = name.rpartition(":")
    if not place or not attribute:
        raise InputError(f"a model is {FORMS}, not {name!r}")
    if place.endswith(".py"):
        found = attrgetter(attribute)(_import_file(existing_file(Path(place))))
    else:
        _search_first("")  # as `python -m` would
        found = pkgutil.resolve_name(name)
    with explained(f"calling {name} without arguments failed"):
        if isinstance(found, nn.Module):
            return found
        takes_victim = victim is not None and "model" in inspect.signature(found).parameters
        model = found(model=victim) if takes_victim else found()
    if not callable(model):
        raise InputError(f"{name} returns {type(model).__name__}, not a model")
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
