"""Adding wrapper blocks to a plan that has been chosen."""

from dataclasses import replace
from typing import Any

from advgen.evaluation.attacks.threat_model import unpinned
from advgen.synthesizer.library import Extensions
from advgen.synthesizer.plan import NoPlan, Plan, best_plan


def repinned(plan: Plan, extensions: Extensions, **blocks: Any) -> Plan:
    """The same attack with wrappers added, each around what the spec pins for its role."""
    if plan.lanes:
        return _repinned_race(plan, extensions, blocks)
    pinned = dict(plan.stated.blocks)
    for role, pin in blocks.items():
        pinned[role] = [*_as_list(pin), *_as_list(pinned.get(role, []))]
    attack = plan.preset.name if plan.preset else None
    spec = plan.spec if plan.stated.chosen("optimization") else unpinned(plan.spec)
    pins = {"attack": attack, "blocks": pinned, "parameters": plan.spec.parameters}
    return best_plan(spec.model_copy(update=pins), extensions)


def _repinned_race(race: Plan, extensions: Extensions, blocks: dict[str, Any]) -> Plan:
    """In the first lane, and in every other on the victim that they fit."""
    first, *others = race.lanes
    leader = repinned(first.plan, extensions, **blocks)
    lanes = [replace(first, plan=leader)]
    for lane in others:
        # A reader that is added to a race is its tuned copy, which is only there for gradients.
        if not lane.on_surrogate and (backpropagates(lane.plan) or "reader" not in blocks):
            try:
                lane = replace(lane, plan=repinned(lane.plan, extensions, **blocks))
            except NoPlan:
                lane = replace(lane, is_relaxed=True)
        lanes.append(lane)
    return replace(race, optimizer=leader.optimizer, scope=leader.scope, lanes=lanes)


def _as_list(pin: Any) -> list[Any]:
    return pin if isinstance(pin, list) else [pin]


def backpropagates(plan: Plan) -> bool:
    return any("gradients" in choice.block.requires for choice in plan.choices())
