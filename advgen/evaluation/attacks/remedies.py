"""The readers that an attack needs in order to get usable scores and gradients from a model."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from advgen.evaluation.checks import Check, Status
from advgen.evaluation.verify.adapter import ModelAdapter
from advgen.evaluation.verify.probes import Gradients, gradient_health

GRADIENTS: dict[Gradients, tuple[Status, str]] = {
    "alive": ("passed", "Gradients reach the image, and are finite."),
    "patchy": ("remedied", "Some gradients are NaN or infinite; the attack bounded them."),
    "revivable": (
        "remedied",
        "The model rounds or detaches, which kills its gradients; the attack passed them"
        " straight through those steps.",
    ),
    "dead": ("remedied", "The model has no usable gradients, so the attack did without them."),
}


@dataclass(frozen=True)
class Remedy:
    """Blocks to pin for the role `reader`, the outermost first, and what to report of them."""

    readers: list[Any] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    has_gradients: bool = True  # with those readers
    may_tune: bool = True  # whether a tuned copy of the model would give the same gradients


def for_scores(model: ModelAdapter) -> Remedy:
    """For an attack that reads the scores, and takes no gradient."""
    return Remedy()


def for_gradients(model: ModelAdapter, images: Tensor) -> Remedy:
    """For an attack that takes gradients. It includes what the scores need."""
    health = gradient_health(model, images)
    readers = ["straight-through"] * (health == "revivable")
    checks = [Check("gradients", *GRADIENTS[health])]
    return Remedy(readers, checks, health != "dead", health == "alive")
