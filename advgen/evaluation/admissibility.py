"""Whether adversarial images keep to their threat model, measured anew in float64."""

import math

import torch
from torch import Tensor

from advgen.evaluation.errors import InadmissibleAttack
from advgen.ontology.spec import Spec
from advgen.synthesizer.filling import LP

ORDERS = {"l0": 0, "l1": 1, "l2": 2, "linf": math.inf}
FLOAT32_STEP = 2.0**-24  # between neighbouring values below one


def lp_size(spec: Spec, change: Tensor) -> Tensor:
    values = spec.values(LP)
    change = change.abs().amax(1) if values.get("unit") == "pixel" else change
    return torch.linalg.vector_norm(change.flatten(1), ORDERS[values["norm"]], dim=1)


def verify(spec: Spec, attack: str, x: Tensor, adversarial: Tensor) -> Tensor:
    """The size of each change. Raises InadmissibleAttack for images that break a constraint."""

    def require(holds: Tensor, complaint: str) -> None:
        if not holds.all():
            raise InadmissibleAttack(f"{attack} returned {int((~holds).sum())} images {complaint}")

    if adversarial.shape != x.shape:
        raise InadmissibleAttack(
            f"{attack} returned {tuple(adversarial.shape)} for {tuple(x.shape)}"
        )
    values = adversarial.flatten(1)
    require(values.isfinite().all(1), "with NaN or infinite values")
    require(((values >= 0) & (values <= 1)).all(1), "outside [0, 1]")
    change = adversarial.cpu().double() - x.cpu().double()
    size, eps = lp_size(spec, change), spec.values(LP)["eps"]
    if eps != "min":
        # Storing x + delta in float32 moves each changed value by up to one step.
        rounding = (
            0 if spec.values(LP)["norm"] == "l0" else lp_size(spec, change.sign()) * FLOAT32_STEP
        )
        require(
            size <= eps * (1 + 1e-5) + rounding, f"beyond eps {eps:.4g}, up to {size.max():.4g}"
        )
    return size
