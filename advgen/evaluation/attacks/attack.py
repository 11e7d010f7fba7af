"""An attack that is ready to run."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from advgen.synthesizer.filling import STATIC
from advgen.synthesizer.plan import Lane, Plan
from advgen.synthesizer.resolving.resolver import Choice

NameOrCallable = str | Callable[..., Any]


@dataclass
class Attack:
    name: str
    function: Callable[..., Any]
    model: torch.nn.Module  # the victim, or the surrogates
    plan: Plan | None = None  # None for the user's own callable
    source: str | None = None
    inputs: dict[str, Any] = field(default_factory=dict)
    tuning: str = "none"

    @property
    def lanes(self) -> list[Lane]:
        """Those that the `lane` of its result indexes, if it is a race."""
        return self.plan.lanes if self.plan else []

    @property
    def is_pooled(self) -> bool:
        """Whether `passes` limits the mean over the images, and not each of them."""
        choices = self.plan.all_choices() if self.plan else []
        return any("pooled-passes" in each.block.provides for each in choices)

    def name_of(self, lane: Lane) -> str:
        return f"{self.name}: {lane.title}"

    def provides(self, capability: str) -> bool:
        return self.plan is not None and self.plan.provides(capability)

    def takes(self, parameter: str) -> bool:
        return self.plan is not None and parameter in inspect.signature(self.function).parameters

    def run(self, x: Any, y: Any, index: Tensor | None, seed: int, **more: Any) -> Any:
        """`index` says which images of the data set these are."""
        if self.plan is None:
            with torch.enable_grad():
                return self.function(self.model, x.clone(), y.clone())
        inputs = self.inputs | more
        target = self.plan.spec.values(STATIC).get("target")
        if isinstance(target, list) and len(target) > 1 and index is not None:
            inputs["target"] = index.new_tensor(target)[index]
        return self.function(self.model, x, y, seed=seed, **inputs)


def expected_passes(plan: Plan, images: int) -> float:
    """About the most that an attack spends on so many images."""

    def steps(choice: Choice) -> float:
        own = choice.values.get("steps") or choice.values.get("effort", 0) / 2
        below = sum(steps(child) for children in choice.slots.values() for child in children)
        return (own + below) * choice.values.get("rounds", 1) * choice.values.get("runs", 1)

    values = {name: value for each in plan.choices() for name, value in each.values.items()}
    each_step = min(images, values.get("minibatch", images)) * (1 + plan.provides("gradients"))
    limit = min(values.get("passes", math.inf), values.get("queries", math.inf)) * images
    return min(limit, max(1, steps(plan.optimizer)) * each_step)
