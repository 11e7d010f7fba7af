"""What the knowledge base finds, as lines of plain text that can be searched and copied whole."""

import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import typer

from advgen.cli.common import in_flow, print_json

if TYPE_CHECKING:
    from advgen.knowledge.catalogue.entries import Entry
    from advgen.knowledge.classification.result import Classification
    from advgen.knowledge.graph.frameworks import Frameworks
    from advgen.knowledge.query.answer import Answer, Gap, Reason

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")  # a paper's text must not steer the terminal


def show(content: Any, as_json: bool, lines: Callable[[], Iterable[str]]) -> None:
    if as_json:
        print_json(content)
    else:
        typer.echo("\n".join(_CONTROL.sub(" ", line) for line in lines()).strip("\n"))


def aligned(rows: Sequence[Sequence[Any]], indent: str = "") -> Iterator[str]:
    cells = [["" if cell is None else str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return (indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _section(title: str, rows: list[list[Any]], shown: int | None = None) -> Iterator[str]:
    yield from ["", f"{title}: {len(rows) or 'none'}"]
    yield from aligned(rows[:shown], "  ")
    if shown and len(rows) > shown:
        yield f"  and {len(rows) - shown} more (--limit 0 shows all)"


def _cited(entry: "Entry") -> list[Any]:
    return [entry.name, entry.year, f"arXiv:{entry.arxiv}" if entry.arxiv else entry.doi]


def listing(answer: "Answer", shown: int | None) -> Iterator[str]:
    yield from (f"warning: {warning}" for warning in answer.warnings)
    generable = {each.name: each for each in answer.generable}
    published = []
    for match in answer.published:
        notes = [f"preset {match.preset}"] if match.preset in generable else []
        notes += [f"not stated: {', '.join(match.fit.not_stated)}"] if match.fit.not_stated else []
        setting = match.fit.setting
        published.append([*_cited(match.entry), setting.task, setting.access, "; ".join(notes)])
    yield from _section("Published attacks that fit", published, shown)
    rows = [[each.name, each.title] for each in generable.values()]
    yield from _section("Attacks that advgen generates for it", rows, shown)
    if rows:
        yield "  `advgen generate SPEC` writes the first. Add `attack: NAME` to SPEC for another."
    misses = [[*_cited(match.entry), match.reason] for match in answer.near_misses]
    yield from _section("Near misses", misses, shown)


def reasons(verdicts: "list[Reason]") -> Iterator[str]:
    kinds = {"published": "{} as published", "generable": "the preset {}"}
    return aligned([[kinds[each.kind].format(each.name) + ":", each.reason] for each in verdicts])


def gaps(found: "list[Gap]", shown: int | None) -> Iterator[str]:
    if not found:
        yield "There is no gap that advgen can generate an attack for."
    for gap in found:
        yield f"advgen generate {shlex.quote(in_flow(gap.spec))}"
        yield f"  generates {gap.attack}; the nearest published attack is {gap.nearest}"
    if len(found) == shown:
        yield "There may be more (--limit 0 shows all)."


def frameworks(terms: "Frameworks") -> Iterator[str]:
    for title, listed in ("Techniques", terms.techniques), ("Mitigations", terms.mitigations):
        rows = [[each.framework, each.id, each.name, ", ".join(each.because)] for each in listed]
        yield from _section(title, rows)


def classification(found: "Classification") -> Iterator[str]:
    if not found.is_attack:
        yield f"Not an evasion attack on images. {found.reason}"
        return
    # The table below is the union of all settings, so it would repeat a single one.
    has_several = sum(len(entry.settings) for entry in found.entries) > 1
    for entry in found.entries:
        yield from _entry(entry, has_several)
    if not found.entries:
        yield found.reason
    rows = [["task", found.task or "not stated", ""]]
    for dimension, supports in found.evidence.items():
        if found.source == "text":
            rows += [[dimension, option, f'"{words}"'] for option, words in supports.items()]
        else:
            rows.append([dimension, ", ".join(supports), ""])
    rows += [["norm", ", ".join(found.norms), ""]] if found.norms else []
    rows += [[dimension, "not stated", ""] for dimension in found.not_stated]
    yield from ["", *aligned(rows, "  ")]
    if found.nearest:
        similar = [[*_cited(entry), entry.title] for entry in found.nearest]
        yield from ["", "Nearest known attacks:", *aligned(similar, "  ")]
    yield from ["", "Draft spec:"]
    yield from (f"  {key}: {in_flow(value)}" for key, value in (found.spec or {}).items())


def _entry(entry: "Entry", with_settings: bool) -> Iterator[str]:
    from advgen.knowledge.catalogue.entries import DATA_SUFFIXES
    from advgen.synthesizer.presets import presets

    yield ""
    yield entry.name + (f" ({', '.join(entry.aliases)})" if entry.aliases else "")
    yield f"  {entry.title}"
    yield f"  {', '.join(entry.authors)}, {entry.year}. {entry.url or ''}".rstrip()
    yield f"  {entry.summary}"
    for setting in entry.settings if with_settings else ():
        words = [
            ", ".join(names) + DATA_SUFFIXES.get(dimension, "")
            for dimension, names in setting.by_dimension().items()
        ]
        details = ", ".join([*setting.norms, *setting.measures])
        yield f"  Setting: {'; '.join(filter(None, [setting.task, *words, details]))}"
    if entry.preset in presets():
        yield f"  To generate it: advgen generate {entry.preset}"
