"""Where an attack belongs in the taxonomy, whatever it was read from."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from advgen.knowledge.catalogue.entries import Entry
from advgen.ontology.spec import Spec
from advgen.ontology.taxonomy import contradictions, dimensions

Evidence = dict[str, dict[str, str]]

# A paper that covers several of these is about the hardest, such as the least knowledge.
_HARDEST_LAST = ("scope", "model-knowledge", "input-constraint")


@dataclass(frozen=True)
class Classification:
    source: str  # "catalogue", "preset", "text", "module" or "behaviour"
    is_attack: bool
    reason: str
    evidence: Evidence = field(default_factory=dict)  # dimension -> option -> what supports it
    task: str | None = None
    norms: list[str] = field(default_factory=list)
    spec: dict[str, Any] | None = None  # a valid draft, for one of its settings
    entries: list[Entry] = field(default_factory=list)  # if it is in the catalogue
    nearest: list[Entry] = field(default_factory=list)  # if it is not
    observed: dict[str, Any] = field(default_factory=dict)  # if it was run

    @property
    def options(self) -> dict[str, list[str]]:
        """By dimension; the union over all settings of the attack."""
        return {dimension: list(options) for dimension, options in self.evidence.items()}

    @property
    def not_stated(self) -> list[str]:
        silent = [name for name in dimensions() if name != "task" and name not in self.evidence]
        return silent if self.is_attack else []

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {
            "options": self.options,
            "not_stated": self.not_stated,
            "entries": [entry.to_dict() for entry in self.entries],
            "nearest": [entry.to_dict() for entry in self.nearest],
        }


def evidence_of(supports: Iterable[tuple[str, str]]) -> Evidence:
    """From option ids, each with its support; of several for one option the first is kept."""
    first = dict(reversed(list(supports)))
    evidence = {
        name: {each.name: first[each.id] for each in dimension.options.values() if each.id in first}
        for name, dimension in dimensions().items()
    }
    return {name: options for name, options in evidence.items() if options and name != "task"}


def draft(
    options: Mapping[str, Iterable[str]],
    task: str | None,
    norms: Sequence[str] = (),
    measures: Sequence[str] = (),
) -> Spec:
    """As many of the options as hold together, with one goal and one scope."""
    spec = Spec().having(f"task.{task}") if task in dimensions()["task"].options else Spec()
    for dimension in dimensions():
        names = list(options.get(dimension, ()))
        if dimension in _HARDEST_LAST:
            names.reverse()
        if dimension in ("specificity", "scope"):
            names = names[:1]
        for option_id in (f"{dimension}.{name}" for name in names):
            if not contradictions([*spec.options, option_id]):
                spec = spec.having(option_id)
    if norms and "imperceptibility.lp" in spec:
        spec = spec.having("imperceptibility.lp", norm=norms[-1])
    if measures and "imperceptibility.attention" in spec:
        spec = spec.having("imperceptibility.attention", measure=measures[0])
    return spec
