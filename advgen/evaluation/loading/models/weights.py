"""Checkpoints, as people save them."""

import argparse
import pickle
import re
import zipfile
from collections.abc import Mapping, Sequence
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


def read_weights(source: str, allow_code: bool) -> State:
    """Read `FILE`, or `FILE:KEY` for one of several sets of weights in a checkpoint."""
    file, _, key = source.rpartition(":")
    if Path(source).exists() or not Path(file).is_file():
        file, key = source, ""
    content = read_checkpoint(Path(file), allow_code)
    held = some(list(content), 10) if isinstance(content, Mapping) else type(content).__name__
    if key:
        content = content.get(key) if isinstance(content, Mapping) else None
    state = _state_within(content)
    if state is None:
        raise InputError(
            f"It is unclear where the weights are in {source}, which holds {held}. Name their key"
            f" after the file, as in --weights {file}:KEY."
        )
    return state


def read_checkpoint(path: Path, allow_code: bool) -> Any:
    with existing_file(path).open("rb") as file:
        start = file.read(40)
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the weights. Run git lfs pull.")
    with explained(f"Cannot read the weights {path}"):
        if start[8:9] == b"{":
            return load_file(path)
        if is_torchscript(path):
            require_trust(path, "a TorchScript program", allow_code)
            return torch.jit.load(path, map_location="cpu")
        try:
            with torch.serialization.safe_globals(HARMLESS):
                return torch.load(path, map_location="cpu", weights_only=not allow_code)
        except pickle.UnpicklingError as error:
            if named := re.search(r"GLOBAL (\S+)", str(error)):
                require_trust(path, f"a checkpoint with a pickled {named[1]}", allow_code)
            raise InputError(f"{path} is damaged, or not a safetensors or torch file.") from error


def is_torchscript(path: Path) -> bool:
    """Going by the list of files in the archive, which runs nothing."""
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.partition("/")[2] == "constants.pkl" for name in archive.namelist())


def require_trust(path: Path, kind: str, allow_code: bool) -> None:
    if not allow_code:
        raise InputError(
            f"{path} is {kind}, and loading it can run code. If you trust the file, pass"
            " --allow-code (in Python, allow_code=True). A plain state dict, a safetensors file or"
            " an ONNX graph needs no such trust."
        )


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
        raise InputError(
            f"Weights can only be loaded into a torch module, not a {type(network).__name__}."
        )
    with explained("The weights do not fit the model"):
        missing, unexpected = network.load_state_dict(aligned(state, network), strict=False)
    require_fit(missing, unexpected)


def require_fit(missing: Sequence[str], unexpected: Sequence[str]) -> None:
    faults = [f"they lack {some(missing)}"] if missing else []
    if unexpected:
        faults.append(f"the model has no {some(unexpected)}")
    if faults:
        raise InputError(f"The weights do not fit the model: {', and '.join(faults)}.")
