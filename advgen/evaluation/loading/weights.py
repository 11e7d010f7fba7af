"""Checkpoints, as people save them."""

import argparse
import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from advgen.evaluation.errors import InputError
from advgen.evaluation.loading.common import existing_file, explained, some

NESTS = ("state_dict", "model_state_dict", "model_state", "model", "net", "network", "module")
# Plain data that training scripts store beside the weights: their arguments, and a best score.
HARMLESS: list[Any] = [
    argparse.Namespace,
    numpy.dtype,
    numpy.float64(0).__reduce__()[0],
    (numpy.float64(0).__reduce__()[0], "numpy.core.multiarray.scalar"),
    *(type(numpy.dtype(name)) for name in ("float32", "float64", "int32", "int64")),
]

State = dict[str, Tensor]


def read_weights(path: Path, allow_code: bool) -> State:
    with existing_file(path).open("rb") as file:
        start = file.read(40)
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the weights: run git lfs pull")
    with explained(f"cannot read the weights {path}"):
        if start[8:9] == b"{":
            return load_file(path)
        try:
            with torch.serialization.safe_globals(HARMLESS):
                content = torch.load(path, map_location="cpu", weights_only=not allow_code)
        except pickle.UnpicklingError as error:
            named = re.search(r"GLOBAL (\S+)", str(error))
            if not named:
                raise InputError(f"{path} is damaged, or no safetensors or torch file") from error
            raise InputError(
                f"{path} holds a pickled {named[1]}, and unpickling can run code: save"
                " model.state_dict() alone, or pass --allow-code if you trust the file"
            ) from error
    state = _state_within(content)
    if state is None:
        held = some(list(content), 10) if isinstance(content, Mapping) else type(content).__name__
        raise InputError(f"cannot tell where the weights are in {path}, which holds {held}")
    return state


def _state_within(content: Any) -> State | None:
    if isinstance(content, nn.Module):
        return content.state_dict()
    if not isinstance(content, Mapping) or not content:
        return None
    if all(isinstance(key, str) and isinstance(value, Tensor) for key, value in content.items()):
        return dict(content)
    found = {key: state for key, value in content.items() if (state := _state_within(value))}
    keys = [key for key in NESTS if key in found][:1] or list(found)
    return found[keys[0]] if len(keys) == 1 else None


def aligned(state: State, network: nn.Module) -> State:
    """Under the network's keys, without what DataParallel, compile or a trainer put before them."""

    def plain(key: str) -> str:
        return re.sub(r"^(module\.)+", "", key.replace("_orig_mod.", ""))

    own = {plain(key): key for key in network.state_dict()}
    readings = [{plain(key): value for key, value in state.items()}]
    while len({key.partition(".")[0] for key in readings[-1]}) == 1 and all(
        "." in key for key in readings[-1]
    ):
        readings.append({key.partition(".")[2]: value for key, value in readings[-1].items()})
    best = max(readings, key=lambda reading: len(reading.keys() & own.keys()))
    return {own.get(key, key): value for key, value in best.items()}


def load_weights(network: Any, state: State) -> None:
    """Strictly: a layer that kept its random weights would make any figure meaningless."""
    if not isinstance(network, nn.Module):
        raise InputError(f"weights need a torch module, not {type(network).__name__}")
    with explained("the weights do not fit the model"):
        missing, unexpected = network.load_state_dict(aligned(state, network), strict=False)
    faults = [f"they lack {some(missing)}"] * bool(missing)
    faults += [f"the model has no {some(unexpected)}"] * bool(unexpected)
    if faults:
        raise InputError(f"the weights do not fit the model: {'; '.join(faults)}")
