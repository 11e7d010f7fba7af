"""What the benchmarks share: their models and images, the peers, and an independent count."""

import argparse
import importlib
import multiprocessing
import os
import platform
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import Mock

import torch
from torch import Tensor, nn


def _collection() -> Any:
    """The `load.py` of the folder that ADVGEN_DATA names; docs/benchmarks.md lists its content."""
    if "ADVGEN_DATA" not in os.environ:
        raise SystemExit("Set ADVGEN_DATA to the folder of benchmark models and images.")
    sys.path.append(os.environ["ADVGEN_DATA"])
    return importlib.import_module("load")


def load_model(name: str) -> nn.Module:
    if ":" in name:
        from advgen.evaluation import models

        return models.load_model(name, "cpu")
    if "ADVGEN_ZOO" in os.environ and name not in _collection().model_names():
        sys.path.append(os.environ["ADVGEN_ZOO"])
        return importlib.import_module("zoo").load_model(name)
    return _collection().load_model(name)


def load_data(name: str, count: int | None = None) -> tuple[Tensor, Tensor]:
    return _collection().load_data(name, count)


def peer(module: str) -> Any:
    """A module of another attack library, as `make peers` installs them."""
    sys.path.append(str(Path(__file__).parents[1] / ".peers"))
    sys.modules.setdefault("visdom", Mock())  # adv-lib imports it for plots only
    return importlib.import_module(module)


class Counted(nn.Module):
    """Counts the images that pass forward and backward through a model, whoever sends them."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.forwards, self.backwards = model, 0, 0
        self.eval()

    @property
    def passes(self) -> int:
        return self.forwards + self.backwards

    def forward(self, images: Tensor) -> Tensor:
        scores = self.model(images)
        self.forwards += len(images)
        if scores.requires_grad:
            scores.register_hook(self._count_backward)
        return scores

    def _count_backward(self, gradient: Tensor) -> None:
        self.backwards += len(gradient)


def _measured(function: Callable[..., Any], *arguments: Any) -> tuple[Any, int]:
    result = function(*arguments)
    # Unlike getrusage, this does not inherit the peak of the parent.
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return result, int(peak[1]) // 1024


def in_new_process(function: Callable[..., Any], *arguments: Any) -> tuple[Any, int]:
    """The function's result and the peak resident MiB of its process, torch included (Linux)."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(_measured, (function, *arguments))


def peak_megabytes(function: Callable[..., Any], *arguments: Any) -> int:
    return in_new_process(function, *arguments)[1]


def parser_for(description: str | None, *tables: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("table", choices=tables)
    return parser


def print_table(headers: list[str], rows: list[list[Any]]) -> None:
    """In Markdown, as the docs show it."""
    for row in headers, ["---"] * len(headers), *rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print(f"\n{platform.machine()}, {torch.get_num_threads()} threads, torch {torch.__version__}")
