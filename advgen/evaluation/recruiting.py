"""The attacks of a run: which ones, on which model, and with which remedies."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor

from advgen.evaluation.adversaries import Adversary, expected_passes
from advgen.evaluation.checks import Check, Status
from advgen.evaluation.errors import InputError
from advgen.evaluation.probing import Gradients, Traits, gradient_health, has_graded_scores, probe
from advgen.evaluation.subject import Subject
from advgen.ontology.findings import SpecError
from advgen.ontology.spec import Spec
from advgen.synthesizer.generating import as_module
from advgen.synthesizer.library import Extensions
from advgen.synthesizer.plan import NoPlan, Plan, best_plan, plans
from advgen.synthesizer.rendering import render
from advgen.templates.blocks.faster import choose_tuning
from advgen.templates.blocks.outputs import read_scores

TUNING_PAYS_FROM = 60  # passes
AVERAGING_CANDIDATES = 12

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


@dataclass
class Recruiter:
    """Turns attacks' names into runnable adversaries, with a check for each remedy."""

    victim: Subject
    traits: Traits
    sample: Tensor
    surrogates: Sequence[Subject] = ()
    extensions: Extensions = ()
    detectors: Sequence[Any] = ()
    is_spread: bool = False  # over several processes
    filled: Spec | None = None  # the threat model of the first plan, before any remedy
    checks: list[Check] = field(default_factory=list)
    health: dict[Subject, Gradients] = field(default_factory=dict)

    def recruit(self, stated: Spec, attacks: Sequence[Any]) -> list[Adversary]:
        if not attacks:
            raise InputError("the list of attacks is empty")
        return [
            Adversary(getattr(each, "__name__", "callable"), each, self.victim)
            if callable(each)
            else self.generated(stated.model_copy(update={"attack": each or stated.attack}))
            for each in attacks
        ]

    def generated(self, stated: Spec) -> Adversary:
        plan = best_plan(stated, self.extensions)
        self.filled = self.filled or plan.spec.model_copy(update={"attack": None})
        model: torch.nn.Module = self.victim
        searched, traits = self.victim, self.traits
        if "model-basis.surrogate-model" in plan.spec:
            if not self.surrogates:
                raise InputError("the model basis is a surrogate, but none was given")
            others = [probe(each, self.sample, True) for each in self.surrogates]
            if any(
                each.task != traits.task or traits.classes not in (None, each.classes)
                for each in others
            ):
                raise InputError("a surrogate must have the task and the classes of the victim")
        if plan.provides("transfer"):
            model, searched, traits = self._ensemble(), self.surrogates[0], others[0]
        if traits.classes is None and plan.provides("scores"):
            raise InputError("the model gives labels only: state `model-knowledge: label-only`")
        if backpropagates(plan):
            plan = self._with_live_gradients(plan, searched)
        if traits.is_random:
            plan = self._with_averaging(plan, bool(stated.attack or stated.blocks))
        if self.is_spread and plan.provides("shared"):
            with suppress(NoPlan):  # each process then fits the same perturbation by itself
                plan = self._repinned(plan, scope="spread")
        return self._ready(plan, model)

    def without_gradients(self, spec: Spec) -> Adversary:
        """The strongest attack on the same goal that has no use for the victim's gradients."""
        return self._ready(self._black_box(spec), self.victim)

    def tuning_for(self, adversary: Adversary, images: int) -> str:
        """A black-box attack must query the victim itself, so only gradients come from a copy."""
        plan, model = adversary.plan, adversary.model
        if not plan or not isinstance(model, Subject) or not self._may_tune(adversary):
            return "none"
        if (passes := expected_passes(plan, images)) < TUNING_PAYS_FROM:
            return "none"
        # Close calls cost passes that no limit allows for, and a smallest change is always close.
        needs = "classification", "individual", "bounded", "direct"
        may_round = all(map(plan.provides, needs)) and not plan.provides("limited")
        sample = model.placed(self.sample)
        may_round &= sample.dtype == torch.float32
        try:
            return choose_tuning(read_scores, model, sample, may_round, passes / 2)
        except torch.OutOfMemoryError:
            return "none"

    def tuned(self, adversary: Adversary, tuning: str) -> Adversary:
        if tuning == "none" or not adversary.plan or not self._may_tune(adversary):
            return adversary
        plan = self._repinned(adversary.plan, reader={"accelerated": {"tuning": tuning}})
        return self._ready(plan, adversary.model, tuning)

    def _may_tune(self, adversary: Adversary) -> bool:
        assert adversary.plan
        blocks = {choice.block.name for choice in adversary.plan.choices()}
        return (
            backpropagates(adversary.plan)
            and any(adversary.model is each for each, now in self.health.items() if now == "alive")
            and not self.traits.is_random
            and not adversary.provides("second-order")
            and not blocks & {"accelerated", "overfired"}  # the latter hooks the model's layers
        )

    def _ready(self, plan: Plan, model: torch.nn.Module, tuning: str = "none") -> Adversary:
        source = render(plan)
        module = as_module(source)
        takes_prior = any("surrogate" in choice.values for choice in plan.choices())
        inputs: dict[str, Any] = {"surrogate": self._ensemble()} if takes_prior else {}
        inputs |= {"detectors": self.detectors} if self.detectors else {}
        lanes = getattr(module, "LANES", ())
        return Adversary(plan.name, module.attack, model, plan, source, inputs, lanes, tuning)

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
        spec = plan.spec if plan.stated.chosen("optimization") else unpinned(plan.spec)
        pins = {"attack": attack, "blocks": pinned, "parameters": plan.spec.parameters}
        return best_plan(spec.model_copy(update=pins), self.extensions)

    def _with_live_gradients(self, plan: Plan, model: Subject) -> Plan:
        if model not in self.health:
            self.health[model] = gradient_health(model, self.sample)
        health = self.health[model]
        self.checks.append(Check("gradients", *GRADIENTS[health]))
        if health == "revivable":
            return self._repinned(plan, reader="straight-through")
        if health == "dead" and plan.provides("transfer"):
            raise InputError("the surrogate has no usable gradients")
        return self._black_box(plan.spec) if health == "dead" else plan

    def _black_box(self, spec: Spec) -> Plan:
        is_graded = has_graded_scores(self.victim, self.sample)
        spec = unpinned(spec).without("model-knowledge.white-box")
        access = "output-transparent" if is_graded else "label-only"
        return best_plan(spec.having(f"model-knowledge.{access}"), self.extensions)

    def _with_averaging(self, plan: Plan, is_named: bool) -> Plan:
        """If the choice is ours, the best attack that can average takes the place of the first."""
        others = () if is_named else plans(unpinned(plan.spec), self.extensions)
        for each in chain([plan], islice(others, AVERAGING_CANDIDATES)):
            with suppress(SpecError):
                averaging = self._averaging(each, plan.stated.blocks)
                detail = "The model is random, so the attack averaged over its draws."
                self.checks.append(Check("steady outputs", "remedied", detail))
                return averaging
        detail = f"The model is random, and {plan.name} trusts single draws: try pgd, or nes."
        self.checks.append(Check("steady outputs", "failed", detail))
        return plan

    def _averaging(self, plan: Plan, pins: dict[str, Any]) -> Plan:
        plan = replace(plan, stated=plan.stated.model_copy(update={"blocks": pins}))
        if backpropagates(plan):
            return self._repinned(plan, estimator="averaged")
        # Differences average by themselves, if their probes are wide enough to beat the noise.
        wide = plan.spec.model_copy(update={"parameters": {"probe": 0.1} | plan.spec.parameters})
        return self._repinned(replace(plan, spec=wide), keeper="keep-last")


def backpropagates(plan: Plan) -> bool:
    return any("gradients" in choice.block.requires for choice in plan.choices())


def unpinned(spec: Spec) -> Spec:
    """The threat model, with the way to attack it left open."""
    spec = spec.without(*(f"optimization.{name}" for name in spec.chosen("optimization")))
    return spec.model_copy(update={"attack": None, "blocks": {}, "parameters": {}})
