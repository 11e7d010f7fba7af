"""The attacks of a run: which ones, on which model, and with which remedies."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor

from advgen.evaluation.attacks import remedies
from advgen.evaluation.attacks.attack import Attack, expected_passes
from advgen.evaluation.attacks.pinning import backpropagates, repinned
from advgen.evaluation.attacks.threat_model import WHITE_BOX, unpinned
from advgen.evaluation.checks import Check
from advgen.evaluation.errors import InputError
from advgen.evaluation.verify.adapter import ModelAdapter, WithBlocks, reader_of
from advgen.evaluation.verify.probes import Traits, has_graded_scores
from advgen.ontology.findings import SpecError
from advgen.ontology.spec import Spec
from advgen.synthesizer.filling import fill
from advgen.synthesizer.generating import as_module
from advgen.synthesizer.library import Extensions
from advgen.synthesizer.plan import Lane, NoPlan, Plan, best_plan, level_of, plans
from advgen.synthesizer.race import with_lanes
from advgen.synthesizer.source.rendering import render
from advgen.templates.blocks.acceleration.tuning import choose_tuning

TUNING_PAYS_FROM = 60  # passes
AVERAGING_CANDIDATES = 12
GOAL_DIMENSIONS = "specificity", "scope", "imperceptibility", "input-constraint"


@dataclass
class AttackBuilder:
    """Turns the names of attacks into runnable ones, with a check for each remedy."""

    victim: ModelAdapter
    traits: Traits
    sample: Tensor
    surrogates: Mapping[ModelAdapter, Traits] = field(default_factory=dict)
    extensions: Extensions = ()
    detectors: Sequence[Any] = ()
    is_distributed: bool = False
    checks: list[Check] = field(default_factory=list)
    gradient_remedies: dict[ModelAdapter, remedies.Remedy] = field(default_factory=dict)

    def build(self, stated: Spec, requested: Sequence[Any]) -> tuple[Spec, list[Attack]]:
        """The attacks, and the one threat model that covers them all.

        What the spec leaves open, the first preset fills in; but the knowledge is the greatest
        that any of them uses.
        """
        attacks: list[Attack] = []
        filled: list[Spec] = []
        for each in requested:
            if callable(each):
                name = getattr(each, "__name__", "callable")
                attacks.append(Attack(name, each, WithBlocks(self.victim)))
                continue
            named = stated.model_copy(update={"attack": each or stated.attack})
            if filled:
                goals = filled[0].options.items()
                options = {k: v for k, v in goals if k.partition(".")[0] in GOAL_DIMENSIONS}
                named = named.model_copy(update={"options": named.options | options})
            plan = best_plan(named, self.extensions)
            attacks.append(self._remedied(plan, named))
            # The lanes of a race use several kinds of optimisation, so it fills in none.
            methods = [] if named.chosen("optimization") else plan.spec.chosen("optimization")
            spec = plan.spec.without(*(f"optimization.{m}" for m in methods if attacks[-1].lanes))
            filled.append(spec.model_copy(update={"attack": None}))
        filled.sort(key=lambda spec: (WHITE_BOX not in spec, "model-knowledge.label-only" in spec))
        return filled[0] if filled else fill(stated, Spec()), attacks

    @property
    def has_gradients(self) -> bool:
        """False if an attack asked for those of the victim, and none could be recovered."""
        remedy = self.gradient_remedies.get(self.victim)
        return remedy is None or remedy.has_gradients

    def extra(self, spec: Spec) -> Attack:
        """An attack for a sanity check. Its remedies are not reported."""
        quiet = replace(self, checks=[], is_distributed=False)
        return quiet._remedied(best_plan(spec, self.extensions), spec)

    def without_gradients(self, spec: Spec) -> Attack:
        """The strongest attack on the same goal that has no use for the victim's gradients."""
        return self.extra(self._black_box(spec))

    def with_safety_margin(self, attack: Attack) -> Attack:
        """The same attack with the parameter `clearance`, if it reads scores."""
        if attack.plan and attack.provides("scores"):
            with suppress(NoPlan):
                plan = repinned(attack.plan, self.extensions, objective="safety-margin")
                return replace(self._ready(plan, attack.model), name=attack.name)
        return attack

    def tuning_for(self, attack: Attack, images: int, is_graded: bool) -> str:
        """A black-box attack must query the victim itself, so only gradients come from a copy."""
        plan, model = attack.plan, attack.model
        if not plan or not isinstance(model, ModelAdapter) or not self._may_tune(attack):
            return "none"
        if (passes := expected_passes(plan, images)) < TUNING_PAYS_FROM:
            return "none"
        # In reduced precision, close calls go to the model itself. That costs passes which no limit
        # allows for, and a smallest change, or some part of a graded output, is always close.
        sample = model.placed(self.sample)
        may_round = all(map(plan.provides, ("individual", "bounded", "direct")))
        may_round &= (
            not (is_graded or plan.provides("limited") or plan.provides("least-likely"))
            and sample.dtype == torch.float32
        )
        try:
            return choose_tuning(
                reader_of(model.reader.blocks), model, sample, may_round, passes / 2
            )
        except torch.OutOfMemoryError:
            return "none"

    def tuned(self, attack: Attack, tuning: str) -> Attack:
        if tuning == "none" or not attack.plan or not self._may_tune(attack):
            return attack
        plan = repinned(attack.plan, self.extensions, reader={"accelerated": {"tuning": tuning}})
        return self._ready(plan, attack.model, tuning)

    def _may_tune(self, attack: Attack) -> bool:
        assert attack.plan
        blocks = {choice.block.name for choice in attack.plan.choices()}
        return (
            backpropagates(attack.plan)
            and any(
                attack.model is m for m, each in self.gradient_remedies.items() if each.may_tune
            )
            and not self.traits.is_random
            and not attack.provides("second-order")
            and not blocks & {"accelerated", "overfired"}  # the latter hooks the model's layers
        )

    def _remedied(self, plan: Plan, stated: Spec) -> Attack:
        model: torch.nn.Module = self.victim
        searched, traits = self.victim, self.traits
        if "model-basis.surrogate-model" in plan.spec:
            self._require_surrogates()
        if plan.provides("transfer"):
            model = self._ensemble(self._surrogates_share_remedies())
            searched, traits = next(iter(self.surrogates.items()))
        if not traits.has_scores and plan.provides("scores"):
            may_look_inside = WHITE_BOX in plan.spec or plan.provides("transfer")
            if not (may_look_inside and self._gradient_remedy(searched).has_gradients):
                raise InputError("the model gives labels only: state `model-knowledge: label-only`")
        if backpropagates(plan):
            plan = self._with_live_gradients(plan, searched)
        else:
            plan = self._with_scores(plan)
        if traits.is_random:
            is_named = bool(stated.attack and not level_of(stated)) or bool(stated.blocks)
            plan = self._with_averaging(plan, is_named)
        plan = with_lanes(plan, stated, self.extensions, traits.is_random)
        plan.lanes[1:] = filter(None, map(self._remedied_lane, plan.lanes[1:]))
        if self.is_distributed and plan.provides("shared"):
            with suppress(NoPlan):  # each process then fits the same perturbation by itself
                plan = repinned(plan, self.extensions, scope="spread")
        return self._ready(plan, model)

    def _remedied_lane(self, lane: Lane) -> Lane | None:
        """With the remedies that the first lane has, as far as it can use them."""
        if lane.on_surrogate:  # which brings its own
            return (
                lane
                if all(self._gradient_remedy(e).has_gradients for e in self.surrogates)
                else None
            )
        if not backpropagates(lane.plan):
            return replace(lane, plan=self._with_scores(lane.plan))
        remedy = self._gradient_remedy(self.victim)
        if not remedy.has_gradients:
            return None
        return replace(lane, plan=self._with_readers(lane.plan, remedy.readers))

    def _require_surrogates(self) -> None:
        if not self.surrogates:
            raise InputError("the model basis is a surrogate, but none was given")
        for each in self.surrogates.values():
            if each.task != self.traits.task or self.traits.classes not in (None, each.classes):
                raise InputError("a surrogate must have the task and the classes of the victim")

    def _ready(self, plan: Plan, model: torch.nn.Module, tuning: str = "none") -> Attack:
        source = render(plan)
        module = as_module(source)
        attack = Attack(plan.name, module.attack, model, plan, source, {}, tuning)
        if attack.takes("surrogate"):
            attack.inputs["surrogate"] = self._ensemble(is_pinned=False)
        if attack.takes("detectors"):
            attack.inputs["detectors"] = self.detectors
        return attack

    def _ensemble(self, is_pinned: bool) -> torch.nn.Module:
        """The surrogates. Each brings its own remedies, unless the plan pins them for all."""
        members = [
            each if is_pinned else WithBlocks(each, self._gradient_remedy(each).blocks)
            for each in self.surrogates
        ]
        return members[0] if len(members) == 1 else torch.nn.ModuleList(members)

    def _surrogates_share_remedies(self) -> bool:
        first, *others = (self._gradient_remedy(each).blocks for each in self.surrogates)
        return all(each == first for each in others)

    def _gradient_remedy(self, model: ModelAdapter) -> remedies.Remedy:
        if model not in self.gradient_remedies:
            self.gradient_remedies[model] = remedies.for_gradients(model, self.sample)
        return self.gradient_remedies[model]

    def _with_live_gradients(self, plan: Plan, model: ModelAdapter) -> Plan:
        remedy = self._gradient_remedy(model)
        self.checks += remedy.checks
        if remedy.has_gradients:
            is_pinned = model is self.victim or self._surrogates_share_remedies()
            return self._with_readers(plan, remedy.readers if is_pinned else [])
        if plan.provides("transfer"):
            raise InputError("the surrogate has no usable gradients")
        return self._with_scores(best_plan(self._black_box(plan.spec), self.extensions))

    def _with_scores(self, plan: Plan) -> Plan:
        readers = remedies.for_scores(self.victim).readers if plan.provides("scores") else []
        return self._with_readers(plan, readers)

    def _with_readers(self, plan: Plan, readers: list[Any]) -> Plan:
        return repinned(plan, self.extensions, reader=readers) if readers else plan

    def _black_box(self, spec: Spec) -> Spec:
        access = (
            "output-transparent" if has_graded_scores(self.victim, self.sample) else "label-only"
        )
        return unpinned(spec).without(WHITE_BOX).having(f"model-knowledge.{access}")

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
            return repinned(plan, self.extensions, estimator="averaged")
        # Differences average by themselves, if their probes are wide enough to beat the noise.
        wide = plan.spec.model_copy(update={"parameters": {"probe": 0.1} | plan.spec.parameters})
        return repinned(replace(plan, spec=wide), self.extensions, keeper="keep-last")
