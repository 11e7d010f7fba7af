"""The signature and the body of a generated `attack`: how its blocks are put together."""

import ast
import re
from dataclasses import dataclass, field
from typing import Any

from advgen.ontology.label_map import LabelMap
from advgen.synthesizer.definitions import Definition, Import, definition
from advgen.synthesizer.plan import Plan, settable
from advgen.synthesizer.resolving.resolver import Choice
from advgen.synthesizer.signatures import INPUTS, Parameter
from advgen.synthesizer.source.expressions import (
    LINE_LENGTH,
    Bracketed,
    Expression,
    layout,
    literal,
    packed,
    prose,
)

UNPACK_MAP = "core/packed_maps.py:unpack_map"


@dataclass(frozen=True)
class Argument:
    """A keyword argument of the generated attack."""

    name: str
    parameter: Parameter
    value: Any
    meaning: str

    @property
    def is_constant(self) -> bool:
        """Whether its default is too long for the signature."""
        return isinstance(self.value, LabelMap) or len(str(literal(self.value))) > 40

    @property
    def default(self) -> str:
        return self.name.upper() if self.is_constant else str(literal(self.value))

    @property
    def declaration(self) -> str:
        line = f"    {self.name}: {self.parameter.annotation} = {self.default},"
        commented = f"{line}  # {' '.join(prose(self.meaning).split())}"
        return commented if self.meaning and len(commented) <= LINE_LENGTH else line


@dataclass
class Wiring:
    plan: Plan
    arguments: list[Argument] = field(default_factory=list)
    uses: list[Definition | Import] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._block_names = {each.block.definition.name for each in self.plan.all_choices()}
        self.problem = packed("problem = ", self._expression(self.plan.scope), indent=8)
        self.optimizer = layout("optimizer = ", self._expression(self.plan.optimizer), indent=8)
        space = self.plan.scope.slots["space"][0]
        self.space = layout("space = ", self._expression(space), indent=4)
        taken = {
            (name, repr(value)) for each in space.walk() for name, value in each.values.items()
        }
        self.space_arguments = [
            each for each in self.arguments if (each.parameter.name, repr(each.value)) in taken
        ]
        # The threat model's arguments first, then the optimiser's, then the rest.
        stated = self.plan.resolver.situation.values
        searching = {name for choice in self.plan.optimizer.walk() for name in choice.values}
        self.arguments.sort(
            key=lambda each: (
                each.parameter.name not in stated,
                each.parameter.name not in searching,
            )
        )

    @property
    def constants(self) -> list[str]:
        """What has to stand above `attack`, because its defaults use it."""
        long = [each for each in self.arguments if each.is_constant]
        lines = [layout(f"{each.default} = ", literal(each.value)) for each in long]
        if any(isinstance(each.value, LabelMap) for each in long):
            return [f"\n{definition(UNPACK_MAP).source}\n\n", *lines]
        return lines

    @property
    def result(self) -> str:
        """The name of the record that the scope's `solve` returns."""
        if self.plan.provides("shared"):
            return "SharedResult"
        solve = re.search(r"def solve\(.*\) -> (\w+):", self.plan.scope.block.definition.source)
        return solve[1] if solve else "Any"

    @property
    def networks(self) -> list[str]:
        """The models that the attack borrows: the one it is called with, and any it is handed."""
        annotations = {each.name: each.parameter.annotation for each in self.arguments}
        single = [name for name, kind in annotations.items() if kind == "Network"]
        many = [f"*{name}" for name, kind in annotations.items() if kind == "Sequence[Network]"]
        return ["model", *single, *many]

    def _expression(self, choice: Choice) -> Expression:
        source = choice.block.definition
        self.uses.append(source)
        items: list[tuple[str, Expression]] = []
        for name, parameter in choice.block.signature.items():
            if name in choice.slots:
                below = [self._expression(child) for child in choice.slots[name]]
                is_list = name != choice.slots[name][0].block.role
                item = Bracketed("[", [("", each) for each in below], "]") if is_list else below[0]
            elif name in settable(choice):
                item = self._argument(parameter, choice.values[name])
            else:
                item = self._input(name)
            items.append((f"{name}=", item))
        if isinstance(source.node, ast.ClassDef):
            return Bracketed(f"{source.name}(", items, ")")
        if not items:
            return source.name
        self.uses.append(Import("functools", "partial"))
        return Bracketed("partial(", [("", source.name), *items], ")")

    def _input(self, name: str) -> str:
        return INPUTS[name]

    def _argument(self, parameter: Parameter, value: Any) -> str:
        """Blocks that agree on a parameter share an argument; those that differ are numbered."""
        namesakes = [each for each in self.arguments if each.parameter.name == parameter.name]
        for argument in namesakes:
            if (argument.value, argument.parameter.annotation) == (value, parameter.annotation):
                return argument.name
        name = f"{parameter.name}_{len(namesakes) + 1}" if namesakes else parameter.name
        if name in {
            "model",
            "seed",
            "problem",
            "optimizer",
            "lanes",
            "partial",
            *self._block_names,
        }:
            name += "_value"
        about = self.plan.resolver.library.glossary.get(parameter.name)
        self.arguments.append(
            Argument(name, parameter, value, about["comment"][0] if about else "")
        )
        self.uses += parameter.file.resolve_all(parameter.annotation)
        if isinstance(value, LabelMap):
            self.uses += definition(UNPACK_MAP).uses
        if "math.inf" in str(literal(value)):
            self.uses.append(Import("math"))
        return name
