"""A spec in the terms of MITRE ATLAS and NIST AI 100-2."""

from dataclasses import asdict, dataclass
from functools import cache
from typing import Any

from advgen.ontology import turtle
from advgen.ontology.checking import check
from advgen.ontology.document import Source
from advgen.ontology.findings import SpecError
from advgen.ontology.spec import Spec


@dataclass
class Term:
    framework: str
    id: str
    name: str
    because: list[str]  # a technique's options, or the ids of the techniques that it mitigates


@dataclass
class Frameworks:
    techniques: list[Term]
    mitigations: list[Term]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


@cache
def _subjects() -> dict[str, turtle.Description]:
    return turtle.describe(turtle.load([turtle.FOLDER / "mappings.ttl"]))


def frameworks(spec: Source | Spec) -> Frameworks:
    """The techniques that a spec's stated options match, and their mitigations."""
    verdict = check(spec)
    if not verdict.valid:
        raise SpecError(verdict.errors)
    techniques: dict[str, Term] = {}
    for option_id in verdict.spec.options:
        if about := _subjects().get(f"urn:advgen:{option_id}"):
            _add(techniques, about["closeMatch"] + about["relatedMatch"], option_id)
    mitigations: dict[str, Term] = {}
    for iri, technique in sorted(techniques.items()):
        _add(mitigations, _subjects()[iri]["mitigatedBy"], technique.id)
    return Frameworks(_in_order(techniques), _in_order(mitigations))


def _add(terms: dict[str, Term], iris: list[str], cause: str) -> None:
    for iri in iris:
        framework, notation, name = (
            _subjects()[iri][key][0] for key in ("framework", "notation", "prefLabel")
        )
        terms.setdefault(iri, Term(framework, notation, name, [])).because.append(cause)


def _in_order(terms: dict[str, Term]) -> list[Term]:
    return sorted(terms.values(), key=lambda term: (term.framework, term.id, term.name))
