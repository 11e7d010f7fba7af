"""What imperceptibility and the input constraint mean for the choice of blocks."""

from dataclasses import dataclass, field
from typing import Any

from advgen.ontology.findings import SpecError
from advgen.ontology.spec import Spec
from advgen.ontology.taxonomy import options
from advgen.synthesizer.filling import ATTENTION, DEFAULT_PLACEMENT, DETECTOR, LP, PHYSICAL, SPATIAL

# Each measure has a space in which this norm of the perturbation bounds it.
NORM_OF_MEASURE = {
    "ssim": "l2",
    "flow": "linf",
    "rotation-translation": "linf",
    "colour": "linf",
    "wasserstein": "l1",
}
CAMERA = ("rotation", "scale", "translation", "perspective", "lighting", "blur", "noise")


@dataclass
class Constraints:
    given: set[str] = field(default_factory=set)
    demands: set[str] = field(default_factory=set)
    values: dict[str, Any] = field(default_factory=dict)
    hints: dict[str, Any] = field(default_factory=dict)


def is_unrestricted(spec: Spec) -> bool:
    """Whether a region may take any colour."""
    bound = spec.values(LP)
    is_whole_range = (bound.get("norm"), bound.get("eps")) == ("linf", 1)
    return SPATIAL in spec and ATTENTION not in spec and is_whole_range


def is_printed(spec: Spec) -> bool:
    """Whether the region is covered with a print."""
    return PHYSICAL in spec and is_unrestricted(spec)


def is_loose_patch(spec: Spec) -> bool:
    """Whether the region is a patch that may come to lie anywhere in the scene."""
    return is_printed(spec) and "area" in spec.values(SPATIAL)


def moves_labels(spec: Spec) -> bool:
    """Whether the perturbation moves a scene that has a label for each pixel."""
    is_warp = spec.values(ATTENTION).get("measure") in ("flow", "rotation-translation")
    is_pixelwise = any("pixelwise" in options()[option_id].grants for option_id in spec.options)
    return is_warp and is_pixelwise and LP not in spec


def constraints_of(spec: Spec, known: set[str]) -> Constraints:
    """`known` holds the capabilities that the rest of the spec gives."""
    found = Constraints()
    _add_distance(spec, found)
    if DETECTOR in spec:
        found.given.add("detector")
    if SPATIAL in spec:
        found.given |= {"spatial", "unrestricted"} if is_unrestricted(spec) else {"spatial"}
        if "scores" in known and "gradients" not in known and ATTENTION not in spec:
            found.demands.add("cropped")
    if PHYSICAL in spec:
        _add_camera(spec, known, found)
    return found


def _add_distance(spec: Spec, found: Constraints) -> None:
    bound = spec.values(LP)
    norm, by_pixel = bound.get("norm", ""), bound.get("unit") == "pixel"
    if ATTENTION in spec:
        measure = spec.values(ATTENTION)["measure"]
        if bound.get("eps") == "min" or "penalty" in bound:
            raise SpecError(
                "beside `attention`, `lp` is a plain bound: give it a number as eps and no penalty"
                " (`eps: min` goes with the measure)"
            )
        if bound:
            found.given.add("also-pixel-l0" if by_pixel else f"also-{norm}")
            found.demands.add("second-bound")
            found.values["lp_eps"] = bound["eps"]
        found.given |= {"attention", "lp", measure}
        found.demands |= {"measured-space", *["moved-labels"] * moves_labels(spec)}
        found.values["eps"] = spec.values(ATTENTION)["eps"]
        norm, by_pixel = NORM_OF_MEASURE[measure], False
    found.given |= {norm, "whole-pixels"} if by_pixel else {norm}
    found.hints["order"] = {"l1": 1, "l2": 2}.get(norm, 0)


def _add_camera(spec: Spec, known: set[str], found: Constraints) -> None:
    stated = spec.values(PHYSICAL)
    found.given.add("physical")
    found.hints |= {f"view_{k}" if k in CAMERA else k: value for k, value in stated.items()}
    found.demands |= {"lighting", "blur", "sensor-noise"}
    if is_loose_patch(spec):
        found.demands.add("placement")
        found.hints = DEFAULT_PLACEMENT | found.hints
    elif stated.keys() & DEFAULT_PLACEMENT:
        raise SpecError(
            "`patch-rotation` and `patch-scale` need a loose patch: `spatial` with `area`, and no"
            " bound on its colours"
        )
    if is_unrestricted(spec) or stated.keys() & {"printability", "smoothness", "palette"}:
        found.demands.add("printable")
    # A search that compares losses would chase lucky views.
    compares = (
        "gradients" not in known
        or "rotation-translation" in found.given
        or set(spec.chosen("optimization")) - {"first-order"}
        or any(spec.values(each).get("eps") == "min" for each in (LP, ATTENTION))
    )
    if compares:
        found.demands.add("fixed-views")
    elif "individual" in known:
        found.demands.add("several-views")
