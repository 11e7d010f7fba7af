"""How much of the goal the model withstands, as the bound or the spent passes grow.

For an untargeted attack that is its accuracy.
"""

from typing import Any

import torch
from torch import Tensor

from advgen.evaluation.attacks.sweep import bounded_option
from advgen.evaluation.attacks.threat_model import is_minimal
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
    levels = [columns["clean_withstood"], *columns["swept"].flip(1).T, columns["withstood"]]
    lowest = _amounts(torch.stack(levels), columns).cummin(0).values
    withstood = lowest.sum(1) / columns["at_stake"].sum()
    return {"eps": [0.0, *bounds[::-1], eps], "withstood": withstood.tolist(), "searched": True}


def against_passes(spec: Spec, columns: dict[str, Tensor]) -> Curve | None:
    """Passes are the mean over all images. A smallest change is not found at any one moment."""
    end = float(columns["passes"].double().mean())
    if is_minimal(spec) or not end:
        return None
    return _falling("passes", columns["after"].double().clamp(max=end), end, columns)


def _amounts(shares: Tensor, columns: dict[str, Tensor]) -> Tensor:
    return shares.double().nan_to_num() * columns["at_stake"]


def _falling(name: str, moments: Tensor, end: float, columns: dict[str, Tensor]) -> Curve:
    moments, order = moments.sort(stable=True)
    before, after = (_amounts(columns[each], columns) for each in ("clean_withstood", "withstood"))
    total = columns["at_stake"].sum()
    withstood = (before.sum() - (before - after)[order].cumsum(0)) / total
    is_last = torch.cat([moments.diff() > 0, moments[-1:] >= 0])
    shown = is_last.nonzero()[:, 0].flip(0)
    shown = shown[:: 1 + len(shown) // POINTS].flip(0)
    return {
        name: [0.0, *moments[shown].tolist(), end],
        "withstood": [
            float(before.sum() / total),
            *withstood[shown].tolist(),
            float(withstood[-1]),
        ],
    }
