"""How much of the goal the model withstands, as the bound or the spent passes grow.

For an untargeted attack on a classifier that is its robust accuracy.
"""

from typing import Any

import torch
from torch import Tensor

from advgen.evaluation.scoring import is_minimal
from advgen.evaluation.sweeping import bounded_option
from advgen.ontology.spec import Spec

POINTS = 100
Curve = dict[str, Any]


def against_eps(spec: Spec, columns: dict[str, Tensor], bounds: list[float]) -> Curve | None:
    """`searched` is false where no attack looked for changes smaller than those it found."""
    if (option := bounded_option(spec)) is None:
        return None
    eps = spec.values(option)["eps"]
    if not bounds:
        sizes = columns["distance"] if eps == "min" else columns["distance"].clamp(max=eps)
        end = float(sizes.max()) if eps == "min" else eps
        return _falling("eps", sizes, end, columns) | {"searched": is_minimal(spec)}
    met = torch.stack([columns["clean_met"], *columns["swept"].flip(1).T, columns["met"]])
    withstood = 1 - met.cummax(0).values.double().mean(1)
    return {"eps": [0.0, *bounds[::-1], eps], "withstood": withstood.tolist(), "searched": True}


def against_passes(spec: Spec, columns: dict[str, Tensor]) -> Curve | None:
    """Passes are the mean over all images. A smallest change or a label map has no one moment."""
    end = float(columns["passes"].double().mean())
    if is_minimal(spec) or "task.segmentation" in spec or not end:
        return None
    return _falling("passes", columns["after"].double().clamp(max=end), end, columns)


def _falling(name: str, moments: Tensor, end: float, columns: dict[str, Tensor]) -> Curve:
    moments, order = moments.sort(stable=True)
    start, gains = columns["clean_met"].double(), (columns["met"] - columns["clean_met"]).double()
    withstood = 1 - start.mean() - gains[order].cumsum(0) / len(order)
    is_last = torch.cat([moments.diff() > 0, moments[-1:] >= 0])
    shown = is_last.nonzero()[:, 0].flip(0)
    shown = shown[:: 1 + len(shown) // POINTS].flip(0)
    return {
        name: [0.0, *moments[shown].tolist(), end],
        "withstood": [1 - float(start.mean()), *withstood[shown].tolist(), float(withstood[-1])],
    }
