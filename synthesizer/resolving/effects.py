"""Whether each pin of a spec has an effect on a plan. One that has none is refused."""

from collections.abc import Iterable
from typing import Any

from advgen.synthesizer.resolving.pins import Pin, all_pins
from advgen.synthesizer.resolving.resolver import Choice
from advgen.synthesizer.resolving.situation import Situation


def idle_pin(
    optimizer: Choice,
    scope: Choice,
    pins: dict[str, Pin],
    overrides: dict[str, Any],
    situation: Situation,
) -> str | None:
    """Why some pinned block or parameter would change nothing; None if they all take effect."""
    live, hidden = _live_choices(optimizer, scope)
    for pin in all_pins(pins):
        if not any(choice.block is pin.block for choice in live):
            role = pin.block.role
            if role in hidden:
                return f"the {role} {pin.block.name} is pinned, but {hidden[role]} does not use it"
            if any(choice.block.role == role for choice in live):
                return f"the {role} {pin.block.name} is pinned, but another pin takes its place"
            return f"the {role} is pinned, but {optimizer.block.name} uses none"
    pinned = [item for pin in all_pins(pins) for item in pin.values.items()]
    ignored, stated = ignored_parameters(live, situation), situation.hints | situation.values
    for name, value in [*pinned, *overrides.items()]:
        if name in ignored or not any(name in choice.block.signature for choice in live):
            cause = ignored.get(name) or f"with {next(iter(hidden.values()))}"
            return f"`{name}` is pinned, but it has no effect {cause}: leave it out"
        if stated.get(name, value) != value:
            return f"`{name}` is pinned to {value}, but the threat model sets it to {stated[name]}"
        if overrides.get(name, value) != value:
            return (
                f"`{name}` is {value} in `blocks` and {overrides[name]} in `parameters`: keep one"
            )
    return None


def ignored_parameters(choices: Iterable[Choice], situation: Situation) -> dict[str, str]:
    """The parameters that some block leaves without effect, each with the words for the cause."""
    ignored: dict[str, str] = {}
    for block in (choice.block for choice in choices):
        ignored |= dict.fromkeys(block.ignores, f"with {block.name}")
        if "passes" in situation.values:
            cause = f"on {block.name} under `passes`, which then sets the effort"
            ignored |= dict.fromkeys(block.ignores_under_limit, cause)
    return ignored


def _live_choices(optimizer: Choice, scope: Choice) -> tuple[list[Choice], dict[str, str]]:
    """The blocks that run to some effect; and for each role of the others, what hides it."""
    live, hidden = [scope, *optimizer.walk()], {}
    for role, (choice,) in scope.slots.items():
        if hider := _hider(optimizer, role) or _hider(scope, role):
            hidden[role] = hider
        else:
            live += choice.walk()
    return live, hidden


def _hider(choice: Choice, role: str) -> str | None:
    """The block that keeps a role of the problem from having any effect through this choice."""
    if role in choice.block.ignores:
        return choice.block.name
    for children in choice.slots.values():
        hiders = [_hider(child, role) for child in children]
        if all(hiders):  # of several optimisers, one that uses the role is enough
            return hiders[0]
    return None
