"""The body of a generated race: the wiring of each lane, under one signature."""

from dataclasses import dataclass
from typing import Any

from advgen.synthesizer.definitions import Import, definition
from advgen.synthesizer.plan import Lane
from advgen.synthesizer.race import SCOUTING
from advgen.synthesizer.resolving.pins import STATED_BY_SPEC
from advgen.synthesizer.signatures import Parameter, parameters_of
from advgen.synthesizer.source.expressions import Bracketed, Expression, layout, literal, packed
from advgen.synthesizer.source.wiring import Wiring

RACE, LANES = "optimizers/race/schedule.py:race", "optimizers/race/lanes.py"
FOR_ALL_LANES = {"batch_size", "clearance", "lp_eps", "outputs"}
NUMBERS = "int", "float", "bool", "str"


@dataclass
class WiredLane:
    title: str
    problem: str
    optimizer: str
    entry: str


class RaceWiring(Wiring):
    """The first lane's parameters and the threat model's are arguments. The rest are written in."""

    def __post_init__(self) -> None:
        self._lane: Lane | None = None  # the one that is being wired, after the first
        super().__post_init__()
        first, *others = self.plan.lanes
        self.lanes = [WiredLane(first.title, self.problem, self.optimizer, self._entry(first))]
        for self._lane in others:
            plan = self._lane.plan
            problem = packed("problem = ", self._expression(plan.scope), indent=8)
            optimizer = layout("optimizer = ", self._expression(plan.optimizer), indent=8)
            self.lanes += [WiredLane(self._lane.title, problem, optimizer, self._entry(self._lane))]
        self._lane = None
        self.call = layout("return ", self._call(), indent=8)

    @property
    def constants(self) -> list[str]:
        titles = literal([lane.title for lane in self.plan.lanes])
        return [*super().constants, layout("LANES = ", titles)]

    def _input(self, name: str) -> str:
        if name == "network" and self._lane and self._lane.on_surrogate:
            priors = definition("gradients/priors.py:guided_differences")
            return self._argument(parameters_of(priors)["surrogate"], None)
        return super()._input(name)

    def _argument(self, parameter: Parameter, value: Any) -> Any:
        if self._lane is None:
            return super()._argument(parameter, value)
        if parameter.name == "eps" and self._lane.drops_ssim:
            return "lp_eps"
        situation = self.plan.resolver.situation
        is_shared = parameter.name in {*FOR_ALL_LANES, *STATED_BY_SPEC, *situation.hints}
        known = any((e.parameter.name, e.value) == (parameter.name, value) for e in self.arguments)
        is_input = not parameter.annotation.startswith(NUMBERS) or parameter.name in FOR_ALL_LANES
        if is_input or (is_shared and known):
            return super()._argument(parameter, value)
        self.uses += [Import("math")] * ("math.inf" in str(literal(value)))
        return literal(value)

    def _entry(self, lane: Lane) -> str:
        items: list[tuple[str, Expression]] = [("problem=", "problem"), ("optimizer=", "optimizer")]
        flags = "weaker_by", "is_relaxed", "resumes", "on_surrogate"
        items += [
            (f"{name}=", literal(getattr(lane, name))) for name in flags if getattr(lane, name)
        ]
        if lane.drops_ssim:
            self.uses += [definition(f"{LANES}:within_ssim"), Import("functools", "partial")]
            items.append(("admits=", "partial(within_ssim, eps=eps)"))
        return layout(
            "", Bracketed("lanes.append(", [("", Bracketed("Lane(", items, ")"))], ")"), indent=8
        )

    def _call(self) -> Bracketed:
        plan, race = self.plan, definition(RACE)
        signature, stated = parameters_of(race), {each.name for each in self.arguments}
        # The margin ranks points whatever loss found them. Else the first lane's loss does.
        margin = plan.resolver.library.blocks["margin"]
        has_margin = all(map(plan.provides, margin.requires))
        self.uses += [race, *[margin.definition] * has_margin]
        items: list[tuple[str, Expression]] = [
            ("", "lanes"),
            ("loss=", margin.definition.name if has_margin else "lanes[0].problem.loss"),
            ("scouting=", self._argument(signature["scouting"], SCOUTING[plan.name])),
            *((f"{name}=", name) for name in ("queries", "passes") if name in stated),
        ]
        facts = {
            "draws": plan.draws,
            "is_graded": plan.provides("graded"),
            "in_pixels": not plan.provides("attention"),
            "needs_start": plan.provides("reports-start"),
        }
        items += [(f"{k}=", literal(v)) for k, v in facts.items() if v != signature[k].default]
        return Bracketed("race(", items, ")")
