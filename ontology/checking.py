"""Holding a spec against the taxonomy's rules."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from advgen.ontology.document import Source, read_document
from advgen.ontology.findings import Finding, SpecError
from advgen.ontology.parsing import Parsed, parse
from advgen.ontology.spec import Spec
from advgen.ontology.taxonomy import Rule, contradictions, dimensions, options, rules


@dataclass
class Verdict:
    spec: Spec  # all that could be read
    errors: list[Finding]
    warnings: list[Finding] = field(default_factory=list)
    lines: dict[str, int | None] = field(default_factory=dict)
    readable: bool = True  # false if there is no YAML or JSON to judge

    @property
    def valid(self) -> bool:
        return not self.errors

    def to_dict(self) -> dict[str, Any]:
        return {
            "valid": self.valid,
            "errors": [asdict(finding) for finding in self.errors],
            "warnings": [asdict(finding) for finding in self.warnings],
            "spec": self.spec.to_dict(),
        }


def check(source: Source | Spec) -> Verdict:
    """Every mistake, contradiction and oddity of a spec at once."""
    try:
        parsed = Parsed(source) if isinstance(source, Spec) else parse(read_document(source))
    except SpecError as error:
        return Verdict(Spec(), error.findings, readable=False)
    verdict = Verdict(parsed.spec, parsed.errors, lines=parsed.lines)
    ids = list(parsed.spec.options)
    for rule in rules():
        for first, second in rule.collisions(ids):
            verb = "contradicts" if rule.is_error else "is odd with"
            finding = Finding(
                f"{_spoken(second)} {verb} {_spoken(first)}: {rule.reason}",
                line=parsed.lines.get(second),
                rule=rule.name,
                fix=_smallest_fix(rule, first, second, ids) if rule.is_error else None,
            )
            (verdict.errors if rule.is_error else verdict.warnings).append(finding)
    verdict.errors.sort(key=lambda finding: finding.line or 0)
    return verdict


def _spoken(option_id: str) -> str:
    return "`" + option_id.replace(".", ": ") + "`"


def _smallest_fix(rule: Rule, first: str, second: str, ids: list[str]) -> str:
    """The one edit that ends this contradiction, adds none, and ends the most others."""
    before = contradictions(ids)
    outcomes = (
        (contradictions(edited), words) for edited, words in _edits(rule, first, second, ids)
    )
    fixes = [each for each in outcomes if each[0] <= before - {(first, second)}]
    return min(fixes, key=lambda each: len(each[0]))[1]


def _edits(rule: Rule, first: str, second: str, ids: list[str]) -> Iterator[tuple[list[str], str]]:
    """Single edits, those first that leave no dimension open."""
    for culprit in second, first:
        option = options()[culprit]
        rest = [each for each in ids if each != culprit]
        if all(options()[each].dimension != option.dimension for each in rest):
            for other in dimensions()[option.dimension].options.values():
                yield [*rest, other.id], f"change {option.dimension} to {other.name}"
        yield rest, f"remove {option.name} from {option.dimension}"
    for excuse in map(options().__getitem__, sorted(rule.unless)):
        yield [*ids, excuse.id], f"add {excuse.name} to {excuse.dimension}"
