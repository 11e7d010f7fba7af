"""Why a plan holds the blocks that it does, and not the others."""

from dataclasses import dataclass

from advgen.synthesizer.library import Block
from advgen.synthesizer.plan import Plan
from advgen.synthesizer.resolving.pins import Pin, overlay
from advgen.synthesizer.resolving.resolver import Choice, Resolver


@dataclass(frozen=True)
class Decision:
    role: str
    block: str
    chosen: bool
    reason: str


def explain(plan: Plan) -> list[Decision]:
    """A decision on every block of every role that the plan has."""
    chosen = {choice.block.name: choice for choice in plan.choices()}
    library = plan.resolver.library
    return [
        Decision(role, block.name, True, chosen[block.name].reason)
        if block.name in chosen
        else Decision(role, block.name, False, _rejection(plan, block))
        for role in library.roles
        if any(choice.block.role == role for choice in chosen.values())
        for block in library.of_role(role)
    ]


def _rejection(plan: Plan, block: Block) -> str:
    resolver = plan.resolver
    if block.name in resolver.pruned:
        return resolver.pruned[block.name]
    if block.wraps:
        return "a wrapper that nothing calls for"
    pins = overlay(resolver.pins, {block.role: Pin(block)})
    trial = Resolver(resolver.library, resolver.situation, pins)
    if next(trial.solutions(), None) is None:
        return trial.obstacle()
    return "fits, but another is pinned" if block.role in resolver.pins else "fits, but ranks lower"


def outline(choice: Choice) -> str:
    """A choice and those below it in one line: `descend(random-start, backprop)`."""
    below = [outline(child) for children in choice.slots.values() for child in children]
    return choice.block.name + (f"({', '.join(below)})" if below else "")


def composition(plan: Plan) -> str:
    """The blocks that tell one attack from another, in one line."""
    problem = (outline(plan.scope.slots[role][0]) for role in ("objective", "loss", "space"))
    return "{} on {} with {} in {}".format(outline(plan.optimizer), *problem)
