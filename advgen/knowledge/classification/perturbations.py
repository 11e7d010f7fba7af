"""What the changes to some images tell about the attack that made them."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

_ORDERS = {"linf": math.inf, "l2": 2, "l1": 1, "l0": 0}
_UNCHANGED = 1e-6  # a change of variables leaves rounding errors on every value
_VISIBLE = 0.1  # a root mean square that is most of the instrument's own contrast


@dataclass(frozen=True)
class Size:
    norm: str
    eps: float | None  # None if the images reach no common bound
    support: str


def _changes(x: Tensor, adversarial: Tensor) -> Tensor:
    change = adversarial.double() - x.double()
    return change * (change.abs() > _UNCHANGED)


def size_of(x: Tensor, adversarial: Tensor) -> Size | None:
    """A bound shows as a size that images share. Without one, each norm has its own shape."""
    change = _changes(x, adversarial).flatten(1).abs()
    change = change[change.any(1)]
    if not len(change):
        return None
    sizes = {norm: torch.linalg.vector_norm(change, p, dim=1) for norm, p in _ORDERS.items()}
    bounds = {norm: _common_bound(size) for norm, size in sizes.items()}
    is_sparse = sizes["l0"].median() < 0.5 * change.shape[1]
    at_peak = (change >= 0.999 * sizes["linf"][:, None]).sum(1) / sizes["l0"]

    bounded = [norm for norm in ("linf", "l2", "l1") if bounds[norm]]
    if is_sparse:
        # The box takes a little from an L1 step, so such images only come near their bound.
        nears_l1_bound = sizes["l1"].median() > 0.95 * sizes["l1"].max() and not bounds["l0"]
        is_coarse = change[change > 0].median() > 2 * _VISIBLE
        if bounds["l1"] or nears_l1_bound or not (is_coarse or bounds["l0"]):
            norm, shape = "l1", "few values change"
        else:
            norm, shape = "l0", "few values change, each freely"
    elif not bounded and change.square().mean().sqrt() > _VISIBLE:
        return None
    elif at_peak.median() > 0.25:
        norm, shape = "linf", "many values change by the same amount"
    elif bounded:
        norm, shape = bounded[0], "the other norms vary"
    else:
        norm, shape = "l2", "all values change, by different amounts"
    eps = bounds[norm]
    reach = f"The images reach {norm} {eps:.4g}" if eps else f"It looks like {norm}, with no bound"
    return Size(norm, eps, f"{reach}: {shape}.")


def _common_bound(sizes: Tensor) -> float | None:
    """The largest size, if a third of the images have it; an attack may stop early on the rest."""
    top = float(sizes.max())
    if (sizes >= top * (1 - 1e-4)).sum() < max(3, len(sizes) / 3):
        return None
    levels = round(top * 255) / 255
    return levels if math.isclose(levels, top, rel_tol=1e-4) else float(f"{top:.4g}")


def is_shared(x: Tensor, adversarial: Tensor) -> bool:
    """One change that is added to every image, or one patch that replaces part of each."""
    change = _changes(x, adversarial)
    unclipped = change.where((adversarial > 0) & (adversarial < 1), math.nan)
    is_added = ~((unclipped - unclipped.nanmedian(0).values).abs() > 1e-5).any(0)
    is_added &= change.sign().amax(0) == change.sign().amin(0)
    is_pasted = (adversarial - adversarial[0]).abs().amax(0) <= 1e-5
    return bool((is_added | is_pasted).all())


def confinement(x: Tensor, adversarial: Tensor) -> str | None:
    """Whether each image changes only within a box that it mostly fills."""
    changed = _changes(x, adversarial).bool().any(1)
    changed = changed[changed.flatten(1).any(1)]
    if not len(changed):
        return None
    boxes = _span(changed.any(2)) * _span(changed.any(1))
    pixels = changed[0].numel()
    fills = changed.sum((1, 2)) >= 0.7 * boxes
    if not (fills & (boxes >= 4) & (boxes <= 0.6 * pixels)).all():
        return None
    return f"Every change lies in a box of at most {int(boxes.max()) / pixels:.0%} of the image."


def _span(marked: Tensor) -> Tensor:
    """For each row, the distance from its first mark to its last, both included."""
    return marked.shape[1] - marked.byte().argmax(1) - marked.flip(1).byte().argmax(1)
