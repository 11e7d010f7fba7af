"""Which presets fit a spec: the synthesizer's own resolver, run on an outline of the library.

Resolving needs only what each block requires, gives and has slots for. Reading that from the cache
spares a query the parsing of every block's Turtle and Python.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields
from functools import cache
from typing import Any

from advgen.knowledge.cache import Cached
from advgen.ontology.findings import SpecError
from advgen.ontology.spec import Spec
from advgen.synthesizer.filling import fill
from advgen.synthesizer.library import Block, Library, Slot, load_library
from advgen.synthesizer.plan import NoPlan, settable
from advgen.synthesizer.presets import presets
from advgen.synthesizer.resolving.pins import Pin, read_pins
from advgen.synthesizer.resolving.resolver import Resolver
from advgen.synthesizer.resolving.situation import situation_of

COMPOSED = "composed"
_RELATIONS = [field.name for field in fields(Block) if field.type == frozenset[str]]


def _plain_pin(pin: Pin) -> list[Any]:
    return [pin.block.name, {name: list(map(_plain_pin, pins)) for name, pins in pin.slots.items()}]


def _derive() -> dict[str, Any]:
    library = load_library()
    blocks = {
        name: {relation: sorted(getattr(block, relation)) for relation in _RELATIONS}
        | {"role": block.role, "rank": block.rank, "parameters": list(block.signature)}
        | {"slots": [[slot.name, slot.role] for slot in block.slots]}
        for name, block in library.blocks.items()
    }
    pins = {
        name: {role: _plain_pin(pin) for role, pin in read_pins(preset.blocks, library).items()}
        for name, preset in presets().items()
    }
    return {"roles": list(library.roles), "labels": library.labels, "blocks": blocks, "pins": pins}


OUTLINE = Cached("library", _derive)


class _Outline(Library):
    """Blocks without their source: enough to resolve a plan, but not to render it."""

    def __init__(self, plain: dict[str, Any]) -> None:
        absent: Any = None
        self.roles, self.labels = dict.fromkeys(plain["roles"], absent), plain["labels"]
        self.blocks = {
            name: Block(
                name=name,
                role=about["role"],
                rank=about["rank"],
                summary="",
                formula=None,
                definition=absent,
                signature=dict.fromkeys(about["parameters"], absent),
                slots=tuple(Slot(*slot) for slot in about["slots"]),
                **{relation: frozenset(about[relation]) for relation in _RELATIONS},
            )
            for name, about in plain["blocks"].items()
        }
        self.pins = {
            name: {role: self._pin(*pin) for role, pin in pins.items()}
            for name, pins in plain["pins"].items()
        }

    def _pin(self, name: str, slots: Mapping[str, list[Any]]) -> Pin:
        inner = {slot: tuple(self._pin(*pin) for pin in pins) for slot, pins in slots.items()}
        return Pin(self.blocks[name], {}, inner)


@cache
def _outline() -> _Outline:
    return _Outline(OUTLINE.get())


def _resolve(spec: Spec, name: str) -> None:
    situation = situation_of(spec)
    pins = dict(_outline().pins.get(name, {}))
    if situation.given >= {"unrestricted", "shared"}:
        pins.pop("space", None)  # as `plans` does, since a shared patch is always opaque
    resolver = Resolver(_outline(), situation, pins)
    roots = next(resolver.solutions(), None)
    if roots is None:
        raise NoPlan(resolver.obstacle())
    taken = {each for root in roots for choice in root.walk() for each in settable(choice)}
    if ignored := sorted(situation.values.keys() - taken):
        raise SpecError(f"`{ignored[0]}` has no meaning for this task and attack")


def completed(stated: Spec, name: str) -> Spec:
    """The spec as `generate` fills it for this preset. A SpecError says why it does not fit."""
    spec = fill(stated, presets()[name].defaults())
    _resolve(spec, name)
    return spec


def default_attack(stated: Spec) -> tuple[str, Spec]:
    """What `generate` writes if the spec names no attack. A SpecError says why nothing fits."""
    spec = fill(stated, Spec())
    given = situation_of(spec).given
    defaults = [each for each in presets().values() if each.default and given >= {*each.needs}]
    for preset in sorted(defaults, key=lambda preset: preset.default or 0):
        with suppress(NoPlan):
            _resolve(spec, preset.name)
            return preset.name, spec
    _resolve(spec, COMPOSED)
    return COMPOSED, spec
