"""From a spec, complete or partial, to ranked plans."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from advgen.ontology import checking
from advgen.ontology.document import Source
from advgen.ontology.findings import Finding, SpecError
from advgen.ontology.spec import Spec
from advgen.ontology.spelling import Vocabulary, fold
from advgen.ontology.taxonomy import dimensions
from advgen.synthesizer.filling import fill, filled_in, with_class_indices, without_names
from advgen.synthesizer.library import Extensions, Library, load_library
from advgen.synthesizer.presets import Preset, preset_names, presets
from advgen.synthesizer.resolving.effects import idle_pin, ignored_parameters
from advgen.synthesizer.resolving.pins import Pin, all_pins, checked_value, overlay, read_pins
from advgen.synthesizer.resolving.resolver import Choice, Resolver
from advgen.synthesizer.resolving.situation import Situation, situation_of
from advgen.synthesizer.signatures import INPUTS, REQUIRED, Parameter

LEVELS = {"race-quick": 0.25, "race": 1, "race-thorough": 5}  # multiples of the usual steps


class NoPlan(SpecError):
    """The spec is valid, but the attack or the blocks that it pins do not fit it."""


@dataclass
class Lane:
    """One plan in a race. templates/blocks/optimizers/race/lanes.py explains the flags."""

    title: str
    plan: "Plan"
    weaker_by: int = 0
    is_relaxed: bool = False
    resumes: bool = False
    on_surrogate: bool = False
    drops_ssim: bool = False


@dataclass
class Plan:
    """A composition of blocks. A race has the blocks of its first lane, and all its lanes."""

    stated: Spec
    spec: Spec  # with all that was left open filled in
    preset: Preset | None
    optimizer: Choice
    scope: Choice
    resolver: Resolver
    lanes: list[Lane] = field(default_factory=list)
    draws: int = 1  # over which a race judges a point

    @property
    def name(self) -> str:
        return self.preset.name if self.preset else "composed"

    @property
    def filled(self) -> dict[str, Any]:
        return filled_in(self.stated, self.spec)

    def choices(self) -> list[Choice]:
        return [*self.scope.walk(), *self.optimizer.walk()]

    def all_choices(self) -> list[Choice]:
        return [each for lane in self.lanes for each in lane.plan.choices()] or self.choices()

    def provides(self, capability: str) -> bool:
        given = capability in self.resolver.situation.given
        return given or any(capability in choice.block.provides for choice in self.choices())


def check(source: Source | Spec, extensions: Extensions = ()) -> checking.Verdict:
    """The taxonomy's verdict; and if the spec pins anything, whether that exists and fits."""
    verdict = _check_names(source, extensions)
    spec = verdict.spec
    if verdict.valid and (spec.attack or spec.blocks or spec.parameters):
        try:
            # Classes and images may be named in ways that only `evaluate` can look up.
            best_plan(without_names(spec), extensions)
        except SpecError as error:
            verdict.errors += error.findings
    return verdict


def _check_names(source: Source | Spec, extensions: Extensions) -> checking.Verdict:
    is_word = isinstance(source, str) and re.fullmatch(r"[\w -]{1,100}", source)
    if is_word and not Path(str(source)).is_file():
        source = {"attack": source}
    verdict = checking.check(source)
    names = preset_names() if verdict.spec.attack else None
    if names and not names.find(verdict.spec.attack):
        verdict.errors.append(
            Finding(names.complaint(verdict.spec.attack), verdict.lines.get("attack"))
        )
    for role, value in verdict.spec.blocks.items():
        try:
            read_pins({role: value}, load_library(extensions))
        except ValueError as error:
            verdict.errors.append(Finding(str(error), verdict.lines.get("blocks")))
    return verdict


def read_spec(source: Source | Spec, extensions: Extensions = ()) -> Spec:
    """A valid spec from a mapping, text, a file or a preset's name."""
    verdict = _check_names(source, extensions)
    if not verdict.valid:
        raise SpecError(verdict.errors)
    return verdict.spec


def plans(source: Source | Spec, extensions: Extensions = ()) -> Iterator[Plan]:
    """The plans that fit, best first. Raises NoPlan, with the reason, if there is none."""
    stated, library = with_class_indices(read_spec(source, extensions)), load_library(extensions)
    if level := level_of(stated):
        stated = _at_level(stated, LEVELS[level], extensions)
    candidates: list[Preset | None] = [None]
    named = presets()[preset_names()[stated.attack]] if stated.attack else None
    spec = fill(stated, named.defaults() if named else Spec())
    situation, stated_pins = situation_of(spec), read_pins(stated.blocks, library)
    if named:
        candidates = [named]
    elif not stated.blocks:
        given = situation.given
        defaults = [each for each in presets().values() if each.default and given >= {*each.needs}]
        candidates = [*sorted(defaults, key=lambda preset: preset.default or 0), None]
    any_found = False
    for preset in candidates:
        preset_pins = dict(_pins_of(preset.name, library)) if preset else {}
        if situation.given >= {"unrestricted", "shared"}:
            preset_pins.pop("space", None)  # a shared patch is opaque, whatever fits it
        resolver = Resolver(library, situation, overlay(preset_pins, stated_pins))
        for optimizer, scope in resolver.solutions():
            any_found = True
            yield _finish(Plan(stated, spec, preset, optimizer, scope, resolver), library)
            if preset and not stated.attack:
                break
    if not any_found:
        subject = f"{preset.name} does not fit" if preset else "no composition of blocks fits"
        raise NoPlan(f"{subject} this spec: {resolver.obstacle()}")


@lru_cache(maxsize=256)
def _pins_of(preset: str, library: Library) -> dict[str, Pin]:
    return read_pins(presets()[preset].blocks, library)


def level_of(stated: Spec) -> str | None:
    """The race that a spec names, if it names one."""
    name = stated.attack and preset_names()[stated.attack]
    return name if name in LEVELS else None


def _at_level(stated: Spec, level: float, extensions: Extensions) -> Spec:
    """The first lane of a race: multistart descent as the preset has it, or the default scaled."""
    usual = best_plan(
        stated.model_copy(update={"attack": None, "blocks": {}, "parameters": {}}), extensions
    )
    if usual.provides("multistart"):
        return stated
    situation = usual.resolver.situation
    taken = {fold(name) for name in [*stated.parameters, *situation.hints, *situation.values]}
    taken |= {fold(name) for name in ignored_parameters(usual.choices(), situation)}
    taken |= {"steps"} if _is_open_ended(situation) else set()
    for choice in usual.optimizer.walk():
        choice.values = {
            name: value
            for name, value in choice.values.items()
            if isinstance(value, int | float | str) and fold(name) not in taken
        }
        if "steps" in choice.values:
            choice.values["steps"] = max(1, round(level * choice.values["steps"]))
    library = usual.resolver.library
    scaled = read_pins({"optimizer": usual.optimizer.as_pin()}, library)
    merged = overlay(scaled, read_pins(stated.blocks, library))
    blocks = {role: pin.as_text() for role, pin in merged.items()}
    pins = {
        "attack": usual.preset and usual.name,
        "blocks": blocks,
        "parameters": stated.parameters,
    }
    return usual.spec.model_copy(update=pins)


def best_plan(source: Source | Spec, extensions: Extensions = ()) -> Plan:
    return next(plans(source, extensions))


def settable(choice: Choice) -> dict[str, Parameter]:
    """A block's parameters, less its slots and the attack's inputs."""
    taken = INPUTS.keys() | choice.slots.keys()
    return {name: each for name, each in choice.block.signature.items() if name not in taken}


def _finish(plan: Plan, library: Library) -> Plan:
    """Give every parameter its value, and make sure that nothing stated goes unused."""
    situation = plan.resolver.situation
    parameters = {
        name: each for choice in plan.choices() for name, each in settable(choice).items()
    }
    if ignored := sorted(situation.values.keys() - parameters.keys()):
        raise NoPlan(f"`{ignored[0]}` has no meaning for this task and attack")
    try:
        names = Vocabulary(f"parameter of {plan.name}", sorted(parameters))
        overrides = {
            names[key]: checked_value(parameters[names[key]], value, library)
            for key, value in plan.stated.parameters.items()
        }
    except ValueError as error:
        raise SpecError(str(error)) from None
    pins = read_pins(plan.stated.blocks, library)
    if reason := idle_pin(plan.optimizer, plan.scope, pins, overrides, situation):
        raise NoPlan(reason)
    pinned_steps = {pin.block for pin in all_pins(pins) if "steps" in pin.values}
    for choice in plan.choices():
        choice.values = _values(choice, situation, overrides, choice.block in pinned_steps)
    _share_plan_wide_values(plan, library)
    if not plan.spec.chosen("optimization"):
        for method in filter(plan.provides, dimensions()["optimization"].options):
            plan.spec = plan.spec.having(f"optimization.{method}")
    return plan


def _is_open_ended(situation: Situation) -> bool:
    """Whether the search should go on until its budget is spent, as a black-box one does."""
    return "limited" in situation.given and "gradients" not in situation.given


def _values(
    choice: Choice, situation: Situation, overrides: dict[str, Any], keeps_steps: bool
) -> dict[str, Any]:
    chosen = dict(choice.values)
    if _is_open_ended(situation) and not keeps_steps:
        # The schedule shrinks to the budget, so this makes the search use all of it.
        chosen["steps"] = min(
            situation.values.get(name, math.inf) for name in ("queries", "passes")
        )
    chosen |= situation.hints | situation.values | overrides
    values = {name: chosen.get(name, each.default) for name, each in settable(choice).items()}
    if missing := [name for name, value in values.items() if value is REQUIRED]:
        raise SpecError(f"{choice.block.name} needs a value for {missing[0]}")
    return values


def _share_plan_wide_values(plan: Plan, library: Library) -> None:
    """A parameter such as `confidence` has one value in all blocks: the largest that is pinned."""
    for name in (name for name, about in library.glossary.items() if about["planWide"]):
        holders = [choice.values for choice in plan.choices() if name in choice.values]
        for values in holders:
            values[name] = max(each[name] for each in holders)
