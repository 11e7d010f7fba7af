"""The lanes of the race: the plans that are worth trying under one threat model.

They are the admissible defaults, the defaults of every weaker adversary, and the defaults of the
problems with a constraint left out. So whatever an adversary with less knowledge, or one under
fewer constraints, would try is tried here too.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from typing import Any

from advgen.ontology.document import Source
from advgen.ontology.findings import SpecError
from advgen.ontology.spec import Spec
from advgen.ontology.taxonomy import options
from advgen.synthesizer.explaining import outline
from advgen.synthesizer.filling import ATTENTION, DETECTOR, LP, PHYSICAL, QUERY_LIMITED
from advgen.synthesizer.library import Extensions
from advgen.synthesizer.plan import Lane, Plan, best_plan, level_of, plans, read_spec
from advgen.synthesizer.presets import presets

PEERS = 2  # further defaults that use the same knowledge as the first
SCOUTING = {"race-quick": 0.5, "race": 1.0, "race-thorough": 3.0}
ACCESS = "white-box", "output-transparent", "label-only"
REFINEMENT: dict[str, Any] = {
    "optimizer": {"descend": {"steps": 20, "step": 0.15, "anneal": 0.9}},
    "start": "warm-start",
    "estimator": "backprop",
}
RIVALS = 3  # wrong classes that each get a lane on a random model
LOCAL_SEARCH: dict[str, Any] = {
    "optimizer": {"random-search": {"proposal": "resumed"}},
    "loss": "margin",
}


def default_plan(source: Source | Spec, extensions: Extensions = ()) -> Plan:
    """What `generate` writes and `evaluate` runs: the race, unless the spec chooses otherwise."""
    stated = read_spec(source, extensions)
    return with_lanes(best_plan(stated, extensions), stated, extensions)


def with_lanes(
    first: Plan, stated: Spec, extensions: Extensions = (), is_random: bool = False
) -> Plan:
    """The race that `first` leads; or `first` itself, if no other plan is asked for or worth it."""
    level = level_of(stated)
    if not level and (stated.attack or stated.blocks or stated.parameters):
        return first
    # A race compares points by their goal and their size, and asks the victim for the verdict.
    apart = "shared", "transfer", "fixed-penalty", "output-penalty"
    if any(map(first.provides, apart)):
        return first
    threat = first.spec.model_copy(update={"attack": None, "blocks": {}, "parameters": {}})
    if not stated.chosen("optimization"):
        threat = threat.without(*(f"optimization.{each}" for each in threat.chosen("optimization")))
    # Such pins may change what counts as a success, and the other lanes do not have them.
    is_strict = bool(stated.blocks.keys() & {"objective", "criterion", "target", "loss"})
    lanes = {_identity(first): Lane(_title(first), first)}
    for lane in _Candidates(threat, level or "race", extensions, is_random).lanes():
        lanes.setdefault(
            _identity(lane.plan), replace(lane, is_relaxed=lane.is_relaxed or is_strict)
        )
    if len(lanes) == 1:
        return first
    spec = threat.model_copy(
        update={k: getattr(stated, k) for k in ("attack", "blocks", "parameters")}
    )
    preset = presets()[level or "race"]
    race = replace(first, stated=stated, spec=spec, preset=preset, lanes=[*lanes.values()])
    race.draws = 8 if is_random else 4 if first.provides("random-views") else 1
    return race


def _title(plan: Plan) -> str:
    return "multistart" if plan.provides("multistart") else plan.name


def _identity(plan: Plan) -> str:
    """The same blocks make the same lane, unless they aim at another class."""
    wanted = "target", "objective", "space", "distance"
    problem = [outline(plan.scope.slots[role][0]) for role in wanted]
    place = [choice.values.get("place") for choice in plan.optimizer.walk()]
    return (
        f"{outline(plan.optimizer)} {problem} {plan.provides('transfer')} {[*filter(None, place)]}"
    )


class _Candidates:
    def __init__(self, threat: Spec, level: str, extensions: Extensions, is_random: bool) -> None:
        self.threat, self.level, self.extensions = threat, level, extensions
        self.is_random = is_random
        knowledge = threat.chosen("model-knowledge")
        self.access = next((n for n, each in enumerate(ACCESS) if each in knowledge), 1)

    def lanes(self) -> Iterator[Lane]:
        yield from self._on_surrogates()
        if QUERY_LIMITED in self.threat:  # the first lane uses up the queries
            return
        relaxed = list(self._relaxed())
        yield from relaxed
        if relaxed and not self.access:
            blocks = REFINEMENT | (
                {"estimator": ["averaged", "backprop"]} if self.is_random else {}
            )
            for plan in self._fitting(self.threat, blocks=blocks):
                yield Lane("refinement", plan, resumes=True)
        if self.is_random and not self.access:
            yield from self._towards_rivals()
        for plan in self._defaults(self.threat, self.access):
            yield Lane(_title(plan), plan)
        for access in range(self.access + 1, len(ACCESS)):
            yield from self._weaker(access)

    def _fitting(self, spec: Spec, **pins: Any) -> list[Plan]:
        with suppress(SpecError):
            return [best_plan(spec.model_copy(update=pins), self.extensions)]
        return []

    def _defaults(self, spec: Spec, access: int, most: int = 1 + PEERS) -> list[Plan]:
        """The default, and the next best presets that make use of this much knowledge."""
        found: list[Plan] = []
        with suppress(SpecError):
            for plan in takewhile(lambda each: each.preset, plans(spec, self.extensions)):
                covered = {name for each in found if each.preset for name in each.preset.covers}
                if not found or (_access_of(plan) == access and plan.name not in covered):
                    found.append(plan)
                if len(found) == most:
                    break
        return [
            self._fitting(spec, attack=self.level)[0]
            if plan is found[0] and plan.provides("multistart")
            else plan
            for plan in found
        ]

    def _on_surrogates(self) -> Iterator[Lane]:
        if "model-basis.surrogate-model" not in self.threat:
            return
        spec = _knowing(self.threat, "full-black-box").without("model-basis.victim-model")
        for plan in self._fitting(spec, passes=None):
            yield Lane(plan.name, plan, on_surrogate=True)

    def _relaxed(self) -> Iterator[Lane]:
        """Without the constraints that cost the search most. Its points are judged with them."""
        spec = self.threat.without(DETECTOR, PHYSICAL)
        left_out = {
            "the detectors": DETECTOR in self.threat,
            "the camera": PHYSICAL in self.threat,
            "averaging": self.is_random,
        }
        variants = [(spec, [name for name, applies in left_out.items() if applies])]
        measure = spec.values(ATTENTION)
        if LP in spec and measure.get("measure") == "ssim" and measure["eps"] != "min":
            variants.append((spec.without(ATTENTION), [*variants[0][1], "SSIM"]))
        for variant, names in reversed(variants):
            for plan in self._defaults(variant, self.access, 1) if names else ():
                title = f"{_title(plan)} without {' and '.join(names)}"
                yield Lane(title, plan, is_relaxed=True, drops_ssim="SSIM" in names)

    def _towards_rivals(self) -> Iterator[Lane]:
        """A mean over draws leads to the likeliest wrong class, which may not be the easiest."""
        for place in range(1, RIVALS + 1):
            descent = {"descend": {"steps": 20, "step": 0.5, "anneal": 0.9}}
            blocks = {
                "optimizer": [{"towards-rival": {"place": place}}, descent],
                "estimator": ["averaged", "backprop"],
            }
            for plan in self._fitting(self.threat, blocks=blocks):
                yield Lane(f"towards rival {place}", plan)

    def _weaker(self, access: int) -> Iterator[Lane]:
        spec, weaker_by = _knowing(self.threat, ACCESS[access]), access - self.access
        if ACCESS[access] == "output-transparent":
            # Under a bound, the adversary's own knowledge gives the space of the other lanes.
            is_bounded = all(spec.values(each).get("eps") != "min" for each in (LP, ATTENTION))
            for plan in self._fitting(self.threat if is_bounded else spec, blocks=LOCAL_SEARCH):
                yield Lane("local search", plan, weaker_by=weaker_by, resumes=True)
        for plan in self._defaults(spec, access, 1):
            yield Lane(plan.name, plan, weaker_by=weaker_by)


def _knowing(spec: Spec, knowledge: str) -> Spec:
    known = [each for each in spec.options if options()[each].dimension == "model-knowledge"]
    return spec.without(*known).having(f"model-knowledge.{knowledge}")


def _access_of(plan: Plan) -> int:
    """The knowledge that the plan makes use of, as an index into ACCESS."""
    needs = {name for choice in plan.optimizer.walk() for name in choice.block.requires}
    if "gradients" in needs:
        return 0
    is_blind = plan.provides("walks") or any(
        c.block.name == "label-differences" for c in plan.choices()
    )
    return 2 if is_blind or not plan.provides("scores") else 1
