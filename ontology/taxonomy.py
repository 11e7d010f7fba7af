"""The taxonomy and its rules as plain objects. An option's id is `dimension.option`."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cache

from advgen.ontology.turtle import (
    FOLDER,
    TASK_FILES,
    Description,
    describe,
    load,
    local_name,
    names,
    of_type,
)


@dataclass(frozen=True)
class Term:
    name: str
    definition: str
    spellings: tuple[str, ...]
    section: str | None  # of the paper; None marks our extension


@dataclass(frozen=True)
class Option(Term):
    dimension: str
    grants: frozenset[str]
    denies: frozenset[str]
    demands: frozenset[str]
    exceeds: frozenset[str]  # ids of the options that know just less

    @property
    def id(self) -> str:
        return f"{self.dimension}.{self.name}"


@dataclass(frozen=True)
class Dimension(Term):
    group: tuple[str, ...]  # from the top of the hierarchy down
    options: dict[str, Option]


@dataclass(frozen=True)
class Rule:
    name: str
    is_error: bool
    given: frozenset[str]
    against: frozenset[str]
    unless: frozenset[str]
    reason: str

    def collisions(self, ids: Collection[str]) -> Iterator[tuple[str, str]]:
        """The pairs of `ids` that break this rule, each once."""
        if not self.unless.isdisjoint(ids):
            return
        seen = set()
        for first in filter(self.given.__contains__, ids):
            seen.add(first)
            for second in filter(self.against.__contains__, ids):
                if not (second in seen and first in self.against):
                    yield first, second


@cache
def _subjects() -> dict[str, Description]:
    return describe(load([FOLDER / "taxonomy.ttl", FOLDER / "rules.ttl", *TASK_FILES]))


def _ancestors(about: Description) -> list[str]:
    return [
        iri for parent in about["broader"] for iri in (*_ancestors(_subjects()[parent]), parent)
    ]


def _in_order(*types: str) -> list[tuple[str, Description]]:
    return sorted(of_type(_subjects(), *types).items(), key=lambda item: int(item[1]["order"][0]))


def _term(name: str, about: Description) -> tuple[str, str, tuple[str, ...], str | None]:
    section = next(iter(about["section"]), None)
    return name.rpartition(".")[2], about["definition"][0], tuple(about["altLabel"]), section


@cache
def options() -> dict[str, Option]:
    """Every option by id."""
    return {
        name: Option(
            *_term(name, about),
            dimension=local_name(about["dimension"][0]),
            grants=names(about["grants"]),
            denies=names(about["denies"]),
            demands=names(about["demands"]),
            exceeds=names(about["exceeds"]),
        )
        for name, about in _in_order("Option")
    }


@cache
def dimensions() -> dict[str, Dimension]:
    """The task, then the paper's nine dimensions."""
    return {
        name: Dimension(
            *_term(name, about),
            group=tuple(_subjects()[iri]["prefLabel"][0] for iri in _ancestors(about)),
            options={each.name: each for each in options().values() if each.dimension == name},
        )
        for name, about in _in_order("Setting", "Dimension")
    }


@cache
def rules() -> tuple[Rule, ...]:
    lineages = {name: {name} | names(_ancestors(about)) for name, about in _in_order("Option")}

    def members(iris: list[str]) -> frozenset[str]:
        return frozenset(name for name, lineage in lineages.items() if lineage & names(iris))

    return tuple(
        Rule(
            name,
            is_error="Contradiction" in names(about["type"]),
            given=members(about["given"]),
            against=members(about["against"]),
            unless=members(about["unless"]),
            reason=about["reason"][0],
        )
        for name, about in of_type(_subjects(), "Contradiction", "Oddity").items()
    )


def contradictions(ids: Collection[str]) -> set[tuple[str, str]]:
    """The pairs of options that cannot hold together."""
    return {pair for rule in rules() if rule.is_error for pair in rule.collisions(ids)}
