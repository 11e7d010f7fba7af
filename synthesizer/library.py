"""All blocks, as a graph: Turtle says what each needs and gives, Python which slots it has."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import networkx as nx
from rdflib.plugins.parsers.notation3 import BadSyntax

from advgen.ontology import turtle
from advgen.ontology.findings import SpecError
from advgen.ontology.spelling import Vocabulary
from advgen.synthesizer.definitions import BLOCKS_FOLDER, Definition, definition
from advgen.synthesizer.signatures import REQUIRED, Parameter, parameters_of

Extensions = Iterable[str | os.PathLike[str]]


@dataclass(frozen=True)
class Slot:
    name: str
    role: str

    @property
    def is_list(self) -> bool:
        return self.name != self.role


@dataclass(frozen=True, eq=False)
class Block:
    name: str
    role: str
    rank: int
    summary: str
    formula: str | None
    requires: frozenset[str]
    excludes: frozenset[str]
    provides: frozenset[str]
    ignores: frozenset[str]  # roles and parameters that have no effect beside it
    ignores_under_limit: frozenset[str]
    definition: Definition
    signature: dict[str, Parameter]
    slots: tuple[Slot, ...]

    @cached_property
    def wraps(self) -> bool:
        return any(slot.role == self.role for slot in self.slots)


class Library:
    """The built-in blocks, and those of any extensions (Turtle files beside their Python)."""

    def __init__(self, extensions: Extensions = ()) -> None:
        sources = [(_built_in(), BLOCKS_FOLDER)]
        sources += [(_extension(path), path.resolve().parent) for path in map(Path, extensions)]
        subjects = {iri: about for described, _ in sources for iri, about in described.items()}
        roles = turtle.of_type(subjects, "Role")
        self.roles = dict(sorted(roles.items(), key=lambda role: int(role[1]["order"][0])))
        self.glossary = turtle.of_type(subjects, "Parameter")
        capabilities = turtle.of_type(subjects, "Capability")
        self.labels = {name: (about["label"] or [name])[0] for name, about in capabilities.items()}
        self._capability_names = Vocabulary("capability", list(self.labels))
        self.role_names = Vocabulary("role", {r: [r.replace("iz", "is")] for r in self.roles})
        blocks: dict[str, Block] = {}
        for described, folder in sources:
            for iri, about in described.items():
                if about["role"]:
                    block = self._block(turtle.local_name(iri), about, folder)
                    if blocks.setdefault(block.name, block) is not block:
                        raise SpecError(f"there is a block named {block.name} already")
        self.blocks = dict(sorted(blocks.items(), key=lambda item: (item[1].rank, item[0])))

    def _block(self, name: str, about: turtle.Description, folder: Path) -> Block:
        try:
            if not about["definition"]:
                raise ValueError('it lacks ag:definition "file.py:name"')
            source = definition(about["definition"][0], folder)
            signature = parameters_of(source)
            requires, excludes, provides = (
                frozenset(self._capability_names[each] for each in turtle.names(about[relation]))
                for relation in ("requires", "excludes", "provides")
            )
            role = self.role_names[turtle.local_name(about["role"][0])]
            rank = int((about["rank"] or ["100"])[0])
        except ValueError as error:
            raise SpecError(f"block {name}: {error}") from error
        slots = [
            Slot(parameter.name, slot_role)
            for slot_role in self.roles
            for parameter in signature.values()
            if parameter.name in (slot_role, f"{slot_role}s")
            and parameter.default is REQUIRED
            and not parameter.annotation.startswith("int")  # `target` is a role, and a class too
        ]
        summary, formula = " ".join(about["comment"]), next(iter(about["formula"]), None)
        return Block(
            name,
            role,
            rank,
            summary,
            formula,
            requires,
            excludes,
            provides,
            turtle.names(about["ignores"]),
            turtle.names(about["ignoresUnderLimit"]),
            source,
            signature,
            tuple(slots),
        )

    def of_role(self, role: str) -> list[Block]:
        return [block for block in self.blocks.values() if block.role == role]

    @cached_property
    def graph(self) -> "nx.DiGraph[tuple[str, str]]":
        """role -> the blocks that fill it -> the roles of their slots, and what they provide."""
        graph: nx.DiGraph[tuple[str, str]] = nx.DiGraph()
        graph.add_nodes_from(("role", role) for role in self.roles)
        for block in self.blocks.values():
            node = ("block", block.name)
            graph.add_edge(("role", block.role), node)
            graph.add_edges_from((node, ("role", slot.role)) for slot in block.slots)
            graph.add_edges_from((node, ("capability", name)) for name in block.provides)
        return graph


@cache
def _built_in() -> dict[str, turtle.Description]:
    return turtle.describe(turtle.load(turtle.BLOCK_FILES))


def _extension(path: Path) -> dict[str, turtle.Description]:
    try:
        return turtle.describe(turtle.load([path]))
    except (OSError, BadSyntax, UnicodeDecodeError, IndexError, AssertionError) as error:
        raise SpecError(f"cannot read the extension {path} as Turtle: {error}") from error


@cache
def _default_library() -> Library:
    return Library()


def load_library(extensions: Extensions = ()) -> Library:
    extensions = [extensions] if isinstance(extensions, str | os.PathLike) else list(extensions)
    return Library(extensions) if extensions else _default_library()
