"""Whether adversarial images keep to their threat model, measured anew in float64."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from advgen.evaluation.errors import InadmissibleAttack, InputError
from advgen.evaluation.verify.transforms import dissimilarity, region_of, rendered
from advgen.ontology.spec import Spec
from advgen.synthesizer.filling import ATTENTION, LP

ORDERS = {"l0": 0, "l1": 1, "l2": 2, "linf": math.inf}
FLOAT32_STEP = 2.0**-24  # between neighbouring values below one
BACK_OFF = [*(2 ** (-quarters / 4) for quarters in range(63)), 0]  # shares of a delta


def lp_size(spec: Spec, change: Tensor) -> Tensor:
    values = spec.values(LP)
    change = change.abs().amax(1) if values.get("unit") == "pixel" else change
    return torch.linalg.vector_norm(change.flatten(1), ORDERS[values["norm"]], dim=1)


def attention_size(spec: Spec, x: Tensor, images: Tensor, delta: Tensor) -> Tensor:
    """The size of the delta that renders as each image; NaN where it does not."""
    # Float32 holds a place only to some steps of the image's side.
    tolerance = 1e-5 + 8 * FLOAT32_STEP * max(x.shape[2:])
    if LP in spec and spec.values(ATTENTION)["measure"] in ("flow", "colour"):
        # Trimmed to the Lp ball, each value lies on the way from the clean to the rendered one.
        expected, size = rendered(spec, x, delta)
        error = images - images.clamp(x.minimum(expected), x.maximum(expected))
        return size.where(error.abs().amax((1, 2, 3)) <= tolerance, math.nan)
    sizes = x.new_full((len(x),), math.nan)
    for share in BACK_OFF if LP in spec else [1]:
        if (left := sizes.isnan()).any():
            expected, size = rendered(spec, x[left], share * delta[left])
            matches = (images[left] - expected).abs().amax((1, 2, 3)) <= tolerance
            sizes[left] = size.where(matches, math.nan)
    return sizes


def verify(
    spec: Spec, attack: str, x: Tensor, adversarial: Tensor, delta: Tensor | None = None
) -> Tensor:
    """The size of each change. Raises InadmissibleAttack for images that break a constraint."""

    def require(holds: Tensor, complaint: str) -> None:
        if not holds.all():
            raise InadmissibleAttack(f"{attack} returned {int((~holds).sum())} images {complaint}")

    return _inspect(spec, attack, x, adversarial, delta, require)


def admissible_size(spec: Spec, x: Tensor, images: Tensor) -> Tensor:
    """The size of each change, or NaN where it breaks a constraint."""
    verdicts: list[Tensor] = []
    size = _inspect(spec, "", x, images, None, lambda holds, _: verdicts.append(holds.cpu()))
    return size.where(torch.stack(verdicts).all(0), math.nan)


def _inspect(
    spec: Spec,
    attack: str,
    x: Tensor,
    adversarial: Tensor,
    delta: Tensor | None,
    require: Callable[[Tensor, str], None],
) -> Tensor:
    if adversarial.shape != x.shape:
        raise InadmissibleAttack(
            f"{attack} returned {tuple(adversarial.shape)} for {tuple(x.shape)}"
        )
    values = adversarial.flatten(1)
    require(values.isfinite().all(1), "with NaN or infinite values")
    require(((values >= 0) & (values <= 1)).all(1), "outside [0, 1]")
    x, images = x.cpu().double(), adversarial.cpu().double()
    change, outside = images - x, ~region_of(spec, *x.shape[2:])
    require(~change[:, :, outside].flatten(1).any(1), "that are changed outside the region")

    def require_within(option: str, size: Tensor, rounding: Tensor | float) -> None:
        if (eps := spec.values(option)["eps"]) != "min":
            complaint = f"beyond eps {eps:.4g}, up to {size.max():.4g}"
            require(size <= eps * (1 + 1e-5) + rounding, complaint)

    if LP in spec:
        size = lp_size(spec, change)
        # Storing x + delta in float32 moves each changed value by up to one step.
        step = 0 if spec.values(LP)["norm"] == "l0" else FLOAT32_STEP
        require_within(LP, size, lp_size(spec, change.sign()) * step)
    if measure := spec.values(ATTENTION).get("measure"):
        if measure == "ssim":
            size = dissimilarity(x, images).relu()
        elif delta is None:
            raise InputError(
                f"a {measure} bound is verified from the perturbation, so {attack} must return an"
                " object with `adversarial` and `delta`"
            )
        else:
            size = attention_size(spec, x, images, delta)
            require(~size.isnan(), f"that are not the {measure} change which their delta describes")
        require_within(ATTENTION, size, 1e-7)
    return size
