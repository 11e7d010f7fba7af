"""Collecting the definitions that a plan uses into one flat namespace."""

import ast
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field

from advgen.ontology.findings import SpecError
from advgen.synthesizer.definitions import BLOCKS_FOLDER, Definition, Import
from advgen.synthesizer.source.expressions import LINE_LENGTH

HARNESS = ("rows.py", "model.py", "outputs.py", "problem.py", "core")  # helpers for all attacks


@dataclass
class Linked:
    """Sources by name, each after all that it uses."""

    aliases: dict[str, Definition]  # a protocol that one class implements is just that class
    sources: dict[str, str] = field(default_factory=dict)
    imports: set[Import] = field(default_factory=set)
    _owners: dict[str, Definition] = field(default_factory=dict)

    def add(self, items: Iterable[Definition | Import]) -> None:
        for item in items:
            if isinstance(item, Import):
                self.imports.add(item)
            elif item.name not in self._owners:
                self._owners[item.name] = item
                self._add_definition(item)
            elif (owner := self._owners[item.name]).source != item.source:
                raise SpecError(
                    f"{owner.file.path.name} and {item.file.path.name} both define {item.name};"
                    " a generated module has one namespace, so rename one"
                )

    def _alias(self, item: Definition | Import) -> Definition | None:
        only = self.aliases.get(item.name)
        return only if only and item not in _closure(only, set()) else None

    def _add_definition(self, definition: Definition) -> None:
        if only := self._alias(definition):
            self.add([only])
            self.sources[definition.name] = f"{definition.name} = {only.name}"
        else:
            uses = sorted(definition.uses, key=_reading_order)
            # Classes first, so that the aliases for them stand together.
            self.add(used for used in uses if _is_plain(used) and used.name not in self.aliases)
            self.add(filter(None, (self._alias(used) for used in uses)))
            self.add(uses)
            self.sources[definition.name] = definition.source

    def sections(self, leading: Iterable[Definition]) -> tuple[str, str]:
        """The algorithm, from these definitions down to their helpers; and all else, the harness.

        A definition that needs the harness to be defined at all, such as a record, goes with it.
        """
        first: dict[str, str] = {}
        seen: set[str] = set()

        def visit(item: Definition | Import) -> None:
            if isinstance(item, Import) or item.name in seen:
                return
            seen.add(item.name)
            uses = [each for each in item.uses if isinstance(each, Definition)]
            helpers = sorted((each for each in uses if not _is_harness(each)), key=_reading_order)
            if _precedes_harness(item) and not self._alias(item):
                constants = [each for each in helpers if not _is_plain(each)]
                for each in *item.prerequisites, *constants:
                    visit(each)
                first[item.name] = self.sources[item.name]
            for each in helpers if not self._alias(item) else ():
                visit(each)

        for definition in leading:
            visit(definition)
        rest = [source for name, source in self.sources.items() if name not in first]
        return _joined(first.values()), _joined(rest)

    def import_lines(self) -> str:
        """As isort orders them: the standard library, then torch."""
        torch = {each for each in self.imports if each.module.partition(".")[0] == "torch"}
        return "\n\n".join("\n".join(_section(part)) for part in (self.imports - torch, torch))


def _joined(sources: Iterable[str]) -> str:
    """Definitions stand two lines apart, and runs of one-line assignments together."""
    groups = itertools.groupby(sources, key=lambda source: "\n" not in source)
    return "\n\n\n".join(("\n" if short else "\n\n\n").join(group) for short, group in groups)


def _is_harness(definition: Definition) -> bool:
    return any(definition.file.path.is_relative_to(BLOCKS_FOLDER / each) for each in HARNESS)


def _precedes_harness(definition: Definition) -> bool:
    """Whether Python can define it before the harness. A constant may call what it uses."""
    if not _is_plain(definition):
        return not any(map(_is_harness, _closure(definition, set())))
    needed = [each for each in definition.prerequisites if isinstance(each, Definition)]
    return all(not _is_harness(each) and _precedes_harness(each) for each in needed)


def _reading_order(item: Definition | Import) -> tuple[str, int]:
    return ("", 0) if isinstance(item, Import) else (item.file.path.name, item.node.lineno)


def _is_plain(item: Definition | Import) -> bool:
    return isinstance(item, Definition) and not isinstance(item.node, ast.Assign)


def _closure(definition: Definition, seen: set[Definition]) -> set[Definition]:
    for used in definition.uses:
        if isinstance(used, Definition) and used not in seen:
            seen.add(used)
            _closure(used, seen)
    return seen


def _section(imports: set[Import]) -> Iterable[str]:
    def spelled(name: str, alias: str) -> str:
        return f"{name} as {alias}" if alias else name

    ordered = sorted(imports)
    yield from (f"import {spelled(each.module, each.alias)}" for each in ordered if not each.name)
    named = (each for each in ordered if each.name)
    for module, group in itertools.groupby(named, key=lambda each: each.module):
        members = sorted(
            group, key=lambda e: (not e.name.isupper(), e.name[0].islower(), e.name.lower())
        )
        names = [each.name for each in members if not each.alias]
        line = f"from {module} import {', '.join(names)}"
        if len(line) > LINE_LENGTH:
            line = f"from {module} import (\n" + "".join(f"    {name},\n" for name in names) + ")"
        yield from [line] if names else []
        yield from (f"from {module} import {spelled(e.name, e.alias)}" for e in members if e.alias)
