"""Where a run takes place: its folder and its device."""

import itertools
import os
import sys
from pathlib import Path

import torch

from advgen.evaluation.runs.resume import require_free, unfinished

RUNS = Path("runs")


def run_folder(given: Path | None, stem: str, command: list[str] | None) -> Path:
    """The folder that was asked for, or else this command's unfinished one, or else a new one."""
    begun = (
        each
        for each in sorted(RUNS.glob(f"{stem}-*"))
        if (manifest := unfinished(each)) and manifest.get("command") == command
    )
    numbered = (RUNS / f"{stem}-{number}" for number in itertools.count(1))
    folder = given or next(begun, None) or next(each for each in numbered if not each.exists())
    if os.environ.get("RANK", "0") == "0":
        require_free(folder)
        if unfinished(folder):
            print(
                f"Taking up the unfinished run in {folder}. To start afresh, delete that folder or"
                " name a new one with --out.",
                file=sys.stderr,
            )
    return folder


def chosen_device(device: str | None) -> str:
    """By default a GPU if there is one; under torchrun, that of this process."""
    if device in (None, "cuda") and torch.cuda.is_available():
        device = f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % torch.cuda.device_count()}"
    device = device or "cpu"
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"The device {device} cannot be used: {error}") from error
    return device
