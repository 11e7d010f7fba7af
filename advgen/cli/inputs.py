"""The models and the data that the flags of `advgen evaluate` name."""

import itertools
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from advgen.evaluation.data import Data
from advgen.evaluation.files import load_data
from advgen.evaluation.models import load_model

Flags = SimpleNamespace  # the arguments of `advgen.cli.evaluating.evaluate`


@dataclass(frozen=True)
class Inputs:
    model: Any
    data: Data
    fit: Data | None
    surrogates: list[Any]
    detectors: list[Any]


def load_inputs(flags: Flags, device: str) -> Inputs:
    def load(name: str, weights: Any, **more: Any) -> Any:
        return load_model(name, device, weights=weights, allow_code=flags.allow_code, **more)

    model = load(flags.model, flags.weights, mean=flags.mean, std=flags.std)
    data = _scored_data(flags, model)
    fit = _fitting_data(flags, model, data) if flags.fit else None
    surrogates = [
        # A hub's model knows its own normalisation; any other is taken to share the victim's.
        load(name, weights, usual=(flags.mean, flags.std))
        for name, weights in _with_weights("surrogate", flags.surrogate, flags.surrogate_weights)
    ]
    detectors = [
        load(name, weights, victim=model)
        for name, weights in _with_weights("detector", flags.detector, flags.detector_weights)
    ]
    return Inputs(model, data, fit, surrogates, detectors)


def _reading(flags: Flags, model: Any) -> dict[str, Any]:
    """The options that --data and --fit share."""
    names = "class_names", "class_order", "label_key", "palette", "mask_ids", "bit_depth", "layout"
    shared = {name: getattr(flags, name) for name in (*names, "mean", "std")}
    return shared | {"model": model, "shape": flags.size}


def _scored_data(flags: Flags, model: Any) -> Data:
    labelling = {"labels": flags.labels, "masks": flags.masks, "unlabelled": flags.unlabelled}
    return load_data(flags.data, **labelling, **_reading(flags, model))


def _fitting_data(flags: Flags, model: Any, scored: Data) -> Data:
    """Read at the size of the scored data, and with its numbering of the classes."""
    reading = _reading(flags, model)
    if not (flags.size or getattr(model, "input_shape", None)):
        reading["shape"] = scored.x[0].shape
    if scored.class_names and not (flags.class_names or getattr(model, "class_names", None)):
        reading |= {"class_names": scored.class_names, "class_order": None}
    if flags.masks and not flags.fit_masks:
        reading |= {"palette": None, "mask_ids": None}
    if flags.fit.is_dir() and not flags.fit_labels:
        reading["label_key"] = None
    reading["unlabelled"] = flags.unlabelled and not (flags.fit_labels or flags.fit_masks)
    return load_data(flags.fit, labels=flags.fit_labels, masks=flags.fit_masks, **reading)


def _with_weights(
    kind: str, names: list[str] | None, files: list[str] | None
) -> list[tuple[str, str | None]]:
    if files and len(files) != len(names or ()):
        raise ValueError(f"Give one --{kind}-weights for each --{kind}, in the same order.")
    return list(zip(names or (), files or itertools.repeat(None), strict=False))
