"""Find the options that the statements support."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from advgen.ontology.reading.cues import any_of, load_cues
from advgen.ontology.reading.statements import Statement

# A body with this many statements touches on settings in passing; those it is about recur.
_LONG_BODY = 30

Cue = Mapping[str, Any]


@dataclass(frozen=True)
class Claims:
    """What the authors say about their own work."""

    abstract: list[Statement]
    body: list[Statement] = field(default_factory=list)

    def support(self, cue: Cue) -> str | None:
        """The first sentence that satisfies the cue, if there is one."""
        in_abstract = [s.sentence for s in self.abstract if _satisfies(s, cue)]
        if len(in_abstract) >= cue.get("sentences", 1):
            return in_abstract[0]
        if cue.get("abstract-only"):
            return None
        in_body = [s.sentence for s in self.body if _satisfies(s, cue)]
        needed = 1 if cue.get("decisive") or len(self.body) < _LONG_BODY else 2
        return in_body[0] if len(in_body) >= needed else None

    def context_fits(self, cue: Cue) -> bool:
        """Whether the abstract as a whole meets the cue's conditions."""

        def mentioned(phrases: str | list[str]) -> bool:
            return any(any_of(phrases).search(s.affirmed) for s in self.abstract)

        if "if-anywhere" in cue and not mentioned(cue["if-anywhere"]):
            return False
        return not ("unless-anywhere" in cue and mentioned(cue["unless-anywhere"]))


def find_options(claims: Claims) -> dict[str, dict[str, str]]:
    """dimension -> option -> supporting sentence, in the order of `options.yaml`."""
    dimensions = load_cues("options")
    found: dict[str, str] = {}
    for dimension, options in dimensions.items():
        for option, cues in options.items():
            supports = (_support(cue, claims, found) for cue in cues)
            if sentence := next(filter(None, supports), None):
                found[f"{dimension}/{option}"] = sentence
    evidence: dict[str, dict[str, str]] = {}
    for key, sentence in found.items():
        dimension, option = key.split("/")
        evidence.setdefault(dimension, {})[option] = sentence
    return evidence


def find_details(kind: str, claims: Claims) -> list[str]:
    """The names under `kind` in `details.yaml` that the claims support."""
    return [name for name, cue in load_cues("details")[kind].items() if claims.support(cue)]


def _support(cue: Cue, claims: Claims, found: Mapping[str, str]) -> str | None:
    if any(key in found for key in cue.get("unless-found", ())) or not claims.context_fits(cue):
        return None
    if "follows-from" in cue:
        return next((found[key] for key in cue["follows-from"] if key in found), None)
    return claims.support(cue)


def _satisfies(statement: Statement, cue: Cue) -> bool:
    if "unless" in cue and any_of(cue["unless"]).search(statement.affirmed):
        return False
    parts = (("says", statement.affirmed), ("denies", statement.denied))
    return any(key in cue and any_of(cue[key]).search(words) for key, words in parts)
