"""The one place where values become source, so that no text in a spec can become code."""

import json
import math
import textwrap
from dataclasses import dataclass
from typing import Any

from advgen.ontology.label_map import LabelMap
from advgen.ontology.spec import in_levels

LINE_LENGTH = 100


@dataclass
class Bracketed:
    """A call or a collection: on one line if it fits, else an item to a line."""

    opening: str
    items: "list[tuple[str, Expression]]"  # each with its `keyword=`, or with nothing
    closing: str

    def __str__(self) -> str:
        inside = ", ".join(f"{keyword}{item}" for keyword, item in self.items)
        is_one_tuple = self.opening == "(" and len(self.items) == 1
        return self.opening + inside + "," * is_one_tuple + self.closing


Expression = str | Bracketed


def layout(prefix: str, expression: Expression, suffix: str = "", indent: int = 0) -> str:
    margin = " " * indent
    line = f"{margin}{prefix}{expression}{suffix}"
    if len(line) <= LINE_LENGTH or isinstance(expression, str):
        return line
    inner = margin + "    " + ", ".join(f"{keyword}{item}" for keyword, item in expression.items)
    if len(inner) <= LINE_LENGTH and expression.opening[0].isalpha():  # a call, as ruff has it
        return "\n".join([margin + prefix + expression.opening, inner, margin + ")" + suffix])
    items = [layout(keyword, item, ",", indent + 4) for keyword, item in expression.items]
    return "\n".join(
        [margin + prefix + expression.opening, *items, margin + expression.closing + suffix]
    )


def packed(prefix: str, call: Expression, indent: int) -> str:
    """A statement whose call has as many arguments on each line as fit, if none needs several."""
    plain, margin = layout(prefix, call, indent=indent), " " * (indent + 4)
    if isinstance(call, str) or plain.count("\n") != len(call.items) + 1:
        return plain
    first, *items, last = plain.split("\n")
    lines = items[:1]
    for item in items[1:]:
        longer = f"{lines[-1]} {item.removeprefix(margin)}"
        lines[-1:] = [longer] if len(longer) <= LINE_LENGTH else [lines[-1], item]
    return "\n".join([first, *lines, f"{last}  # fmt: skip"])


def literal(value: Any) -> Expression:
    match value:
        case None | bool() | int():
            return repr(value)
        case float() if math.isfinite(value):
            return (in_levels(value) or repr(value)).replace("/", " / ")
        case float():
            return "math.inf" if value == math.inf else f'float("{value}")'
        case str():
            is_basic = all(ord(character) <= 0xFFFF for character in value)
            return json.dumps(value) if is_basic else ascii(value)
        case list() | tuple():
            return Bracketed("(", [("", literal(item)) for item in value], ")")
        case LabelMap():
            parts = [value.height, value.width, *textwrap.wrap(value.packed, 92)]
            return Bracketed("unpack_map(", [("", literal(part)) for part in parts], ")")
    raise TypeError(f"{type(value).__name__} has no literal")


def prose(text: str) -> str:
    """Text that stays text inside a docstring or a comment."""
    printable = "".join(each if each.isprintable() or each == "\n" else " " for each in text)
    return printable.replace("\\", "\\\\").replace('"""', '\\"\\"\\"')
