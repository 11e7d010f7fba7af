"""Leaving the user's models as they were found."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from advgen.evaluation.errors import InputError
from advgen.evaluation.loading.fingerprints import modules_in
from advgen.templates.blocks.model import borrowed


@contextmanager
def frozen(seed: int, *networks: Any) -> Iterator[None]:
    """In eval mode, under a private seed, and with the ranges of fake quantisation held still.

    Some layers update their buffers even in eval mode, so all buffers are put back afterwards.
    """
    roots = [module for network in networks for module in modules_in(network)]
    layers = list(nn.ModuleList(roots).modules())
    with borrowed(seed, *roots):
        saved = [
            (layer, name, buffer, buffer.clone())
            for layer in layers
            for name, buffer in layer.named_buffers(recurse=False)
            if buffer.layout == torch.strided and not buffer.is_meta
        ]
        try:
            for layer in layers:
                _stop_observing(layer)
            yield
        finally:
            for layer, name, buffer, values in saved:
                _restore(layer, name, buffer, values)


def _stop_observing(layer: Any) -> None:
    if not isinstance(getattr(layer, "observer_enabled", None), Tensor):
        return
    least = getattr(getattr(layer, "activation_post_process", None), "min_val", None)
    is_blank = least is not None and not (least.numel() and least.isfinite().all())
    if is_blank and layer.observer_enabled and layer.fake_quant_enabled:
        raise InputError(
            "the model simulates quantisation, but its observers have seen no data, so its ranges"
            " are not set: load its trained state, or pass some images through it first"
        )
    layer.observer_enabled.zero_()


def _restore(layer: nn.Module, name: str, buffer: Tensor, values: Tensor) -> None:
    if getattr(layer, name, None) is not buffer:
        setattr(layer, name, buffer)
    if not torch.equal(buffer, values):
        with torch.inference_mode(buffer.is_inference()), torch.no_grad():
            buffer.resize_as_(values).copy_(values)
