"""The attacks of a run: which ones, on which model, and with which remedies."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from advgen.evaluation.errors import InputError
from advgen.evaluation.probing import Traits, gradient_health, probe
from advgen.evaluation.subject import Subject
from advgen.ontology.spec import Spec
from advgen.synthesizer.filling import STATIC
from advgen.synthesizer.generating import as_module
from advgen.synthesizer.library import Extensions
from advgen.synthesizer.plan import NoPlan, Plan, best_plan
from advgen.synthesizer.rendering import render

Attack = str | Callable[..., Any]


@dataclass
class Adversary:
    name: str
    function: Callable[..., Any]
    model: torch.nn.Module  # the victim, or the surrogates
    plan: Plan | None = None  # None for the user's own callable
    source: str | None = None
    inputs: dict[str, Any] = field(default_factory=dict)

    def run(self, x: Any, y: Any, index: Tensor | None, seed: int) -> Any:
        """`index` says which images of the data set these are."""
        if self.plan is None:
            with torch.enable_grad():
                return self.function(self.model, x.clone(), y.clone())
        inputs = dict(self.inputs)
        target = self.plan.spec.values(STATIC).get("target")
        if isinstance(target, list) and len(target) > 1 and index is not None:
            inputs["target"] = index.new_tensor(target)[index]
        return self.function(self.model, x, y, seed=seed, **inputs)


@dataclass
class Recruiter:
    """Turns attacks' names into runnable adversaries, noting each remedy that it applies."""

    victim: Subject
    traits: Traits
    sample: Tensor
    surrogates: Sequence[Subject] = ()
    extensions: Extensions = ()
    detectors: Sequence[Any] = ()
    notes: list[str] = field(default_factory=list)

    def recruit(self, stated: Spec, attack: Attack | Sequence[Attack] | None) -> list[Adversary]:
        attacks = list(attack) if isinstance(attack, list | tuple) else [attack]
        if not attacks:
            raise InputError("the list of attacks is empty")
        return [
            Adversary(getattr(each, "__name__", "callable"), each, self.victim)
            if callable(each)
            else self._generated(stated.model_copy(update={"attack": each or stated.attack}))
            for each in attacks
        ]

    def _generated(self, stated: Spec) -> Adversary:
        plan = best_plan(stated, self.extensions)
        model: torch.nn.Module = self.victim
        searched, traits = self.victim, self.traits
        if "model-basis.surrogate-model" in plan.spec:
            if not self.surrogates:
                raise InputError("the model basis is a surrogate, but none was given")
            others = [probe(each, self.sample) for each in self.surrogates]
            if any(
                each.task != traits.task or traits.classes not in (None, each.classes)
                for each in others
            ):
                raise InputError("a surrogate must have the task and the classes of the victim")
        if plan.provides("transfer"):
            model, searched, traits = self._ensemble(), self.surrogates[0], others[0]
        if traits.classes is None and plan.provides("scores"):
            raise InputError("the model gives labels only: state `model-knowledge: label-only`")
        if plan.provides("gradient-of-loss"):
            plan = self._with_live_gradients(plan, searched)
        if traits.is_random:
            plan = self._with_averaging(plan)
        source = render(plan)
        takes_prior = any("surrogate" in choice.values for choice in plan.choices())
        inputs: dict[str, Any] = {"surrogate": self._ensemble()} if takes_prior else {}
        inputs |= {"detectors": self.detectors} if self.detectors else {}
        return Adversary(plan.name, as_module(source).attack, model, plan, source, inputs)

    def _ensemble(self) -> torch.nn.Module:
        is_single = len(self.surrogates) == 1
        return self.surrogates[0] if is_single else torch.nn.ModuleList(self.surrogates)

    def _repinned(self, plan: Plan, **blocks: Any) -> Plan:
        """The same attack with wrappers added, each around what the spec pins for its role."""
        pinned = dict(plan.stated.blocks)
        for role, pin in blocks.items():
            below = pinned.get(role, [])
            pinned[role] = [pin, *(below if isinstance(below, list) else [below])]
        attack = plan.preset.name if plan.preset else None
        spec = plan.spec.without(*_unstated_method(plan))
        return best_plan(
            spec.model_copy(update={"attack": attack, "blocks": pinned}), self.extensions
        )

    def _with_live_gradients(self, plan: Plan, model: Subject) -> Plan:
        health = gradient_health(model, self.sample)
        if health == "alive":
            return plan
        if health == "revivable":
            self.notes.append(
                "The model rounds or detaches, which kills its gradients; the attack passed them"
                " straight through those steps."
            )
            return self._repinned(plan, reader="straight-through")
        if plan.provides("transfer"):
            raise InputError("the surrogate has no usable gradients")
        self.notes.append(
            f"The model has no usable gradients, so a score-based attack replaced {plan.name}."
        )
        strategy = [f"optimization.{name}" for name in plan.spec.chosen("optimization")]
        spec = plan.spec.without("model-knowledge.white-box", *strategy)
        spec = spec.having("model-knowledge.output-transparent")
        return best_plan(spec.model_copy(update={"attack": None, "blocks": {}, "parameters": {}}))

    def _with_averaging(self, plan: Plan) -> Plan:
        remedy = (
            {"estimator": "averaged"}
            if plan.provides("gradient-of-loss")
            else {"keeper": "keep-lowest"}
        )
        try:
            plan = self._repinned(plan, **remedy)
        except (NoPlan, ValueError):
            self.notes.append(f"The model is random, and {plan.name} cannot average over it.")
        else:
            self.notes.append("The model is random, so the attack did not trust single draws.")
        return plan


def _unstated_method(plan: Plan) -> list[str]:
    if plan.stated.chosen("optimization"):
        return []
    return [f"optimization.{name}" for name in plan.spec.chosen("optimization")]
