"""The blocks and parameters that a spec or a preset fixes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from advgen.ontology.parameters import number, whole_number
from advgen.ontology.spelling import Vocabulary
from advgen.synthesizer.library import Block, Library
from advgen.synthesizer.signatures import INPUTS, Parameter

# These describe the threat model, so that only the dimensions may set them.
STATED_BY_SPEC = frozenset(
    {"eps", "order", "target", "image", "remove", "classes", "grow", "shift", "void"}
    | {"queries", "passes", "mask", "boxes", "area", "pixelwise"}
)
_TYPES = {"int": int, "float": float, "bool": bool, "str": str}
_LIMITS = {"above": "gt", "below": "lt", "maximum": "le"}


@dataclass(frozen=True, eq=False)
class Pin:
    block: Block
    values: dict[str, Any] = field(default_factory=dict)
    slots: "dict[str, tuple[Pin, ...]]" = field(default_factory=dict)

    def around(self, inner: "Pin") -> "Pin":
        """This chain with `inner` at its open end, if it has one."""
        role = self.block.role
        if role not in (slot.name for slot in self.block.slots):
            return self
        below = self.slots[role][0].around(inner) if role in self.slots else inner
        return replace(self, slots=self.slots | {role: (below,)})

    def without(self, role: str) -> "Pin":
        """The same, with a role left open at every depth."""
        slots = {
            name: tuple(pin.without(role) for pin in pins)
            for name, pins in self.slots.items()
            if name != role
        }
        return replace(self, slots=slots)

    def as_text(self) -> dict[str, Any]:
        """What a spec's `blocks` would say."""
        is_list = {slot.name: slot.is_list for slot in self.block.slots}
        below = {
            name: [pin.as_text() for pin in pins] if is_list[name] else pins[0].as_text()
            for name, pins in self.slots.items()
        }
        return {self.block.name: self.values | below}

    def walk(self) -> "Iterator[Pin]":
        yield self
        for pins in self.slots.values():
            for pin in pins:
                yield from pin.walk()


def all_pins(pins: Mapping[str, Pin]) -> list[Pin]:
    return [inner for outer in pins.values() for inner in outer.walk()]


def read_pins(blocks: Mapping[str, Any], library: Library) -> dict[str, Pin]:
    """A spec's `blocks`, by role. A ValueError names the first mistake."""
    roles = [library.role_names[role] for role in blocks]
    if len(set(roles)) < len(roles):
        raise ValueError("a role is given twice")
    return {
        role: _pin(role, value, library) for role, value in zip(roles, blocks.values(), strict=True)
    }


def _pin(role: str, value: Any, library: Library) -> Pin:
    """A name, `{name: {parameter or role: ...}}`, or a list of those that each wrap the next."""
    if isinstance(value, list) and 0 < len(value) <= 16:
        outer = _pin(role, value[0], library)
        if len(value) == 1:
            return outer
        if role not in (slot.name for slot in outer.block.slots):
            raise ValueError(f"{outer.block.name} wraps no other {role}, so it must come last")
        return outer.around(_pin(role, value[1:], library))
    name, settings = next(iter(value.items())) if isinstance(value, dict) and value else (value, {})
    if (
        not isinstance(name, str)
        or not isinstance(settings, dict | None)
        or (isinstance(value, dict) and len(value) > 1)
    ):
        raise ValueError(f"{role} takes a block's name, {{name: {{parameter: value}}}}, or a list")
    block = library.blocks[Vocabulary(role, [each.name for each in library.of_role(role)])[name]]
    known = Vocabulary(
        f"parameter of {block.name}", [n for n in block.signature if n not in INPUTS]
    )
    slots = {slot.name: slot for slot in block.slots}
    pin = Pin(block)
    for key, setting in (settings or {}).items():
        if slot := slots.get(known[key]):
            each = setting if slot.is_list and isinstance(setting, list) else [setting]
            pin.slots[slot.name] = tuple(_pin(slot.role, item, library) for item in each)
        else:
            pin.values[known[key]] = checked_value(block.signature[known[key]], setting, library)
    if missing := [
        name for name, slot in slots.items() if slot.is_list and not pin.slots.get(name)
    ]:
        raise ValueError(f"{block.name} needs a list of {missing[0]}")
    return pin


def checked_value(parameter: Parameter, value: Any, library: Library) -> Any:
    """The value in the parameter's type, within the limits that the glossary gives."""
    name, kind = parameter.name, _TYPES.get(parameter.annotation)
    if name in STATED_BY_SPEC:
        raise ValueError(f"{name} belongs to the threat model: state it with its option")
    if kind is None:
        raise ValueError(f"{name} is passed to the generated attack, and cannot be pinned")
    limits: dict[str, Any] = {}
    try:
        if kind in (int, float):
            value = whole_number(value) if kind is int else number(value)
            if name in library.glossary:
                about = library.glossary[name]
                limits = {"ge": 0} | {k: float(about[w][0]) for w, k in _LIMITS.items() if about[w]}
            limits |= {"allow_inf_nan": False} if kind is float else {}
        shape: Any = Annotated[kind, Field(**limits)]
        return TypeAdapter(shape).validate_python(value)
    except ValidationError as error:
        raise ValueError(f"{name}: {error.errors()[0]['msg']}") from None
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def overlay(preset: dict[str, Pin], stated: dict[str, Pin]) -> dict[str, Pin]:
    """A preset's pins with the user's on top: a wrapper wraps, and any other block replaces."""
    for role in stated.keys() - {"optimizer"}:
        preset = {name: pin if name == role else pin.without(role) for name, pin in preset.items()}
    merged = dict(preset)
    for role, pin in stated.items():
        below = preset.get(role)
        if below and below.block is pin.block:
            merged[role] = Pin(pin.block, below.values | pin.values, below.slots | pin.slots)
        else:
            merged[role] = pin.around(below) if below else pin
    return merged
