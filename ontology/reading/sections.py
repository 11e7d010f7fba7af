"""Separate a paper's abstract from its body, and drop the sections on other people's work."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from advgen.ontology.reading.cues import any_of, load_cues

_MAX_HEADING_LENGTH = 90
# Extraction loses a heading now and then, but a larger jump is a table row or a page number.
_MAX_NUMBER_STEP = 2
# Headings and contents before the abstract: a title, a subtitle and the authors.
_TITLE_PARTS = 8
# Longer than any abstract, so an opening of this length has run on into the body.
_MAX_ABSTRACT_LENGTH = 3500

_MARKDOWN = re.compile(r"(#{1,6}) +(.+)")
_LATEX = re.compile(r"\\((?:sub){0,2})section\*?\{(.+)\}")
_NUMBER = re.compile(r"(\d{1,2}(?:\.\d{1,2}){0,3}|[IVX]{1,4}(?=\.)|[A-H](?=\.))\.? +(?=[A-Z])")
_ROMAN = ("I", "II", "III", "IV", "V", "VI", "VII", "VIII", "IX", "X", "XI", "XII")
_RUN_IN = re.compile(r"([A-Z][A-Za-z -]{3,40}) ?[.:\u2013\u2014]")
_RUN_IN_DEPTH = 9
_END_OF_PROSE = re.compile(r"[a-z]{2}\.(?:\s|$)")


@dataclass(frozen=True)
class Paper:
    abstract: str
    """With the title, if there is one. All of the text when it is short and has no sections."""
    sections: list[str]


@dataclass(frozen=True)
class _Heading:
    depth: int
    title: str
    rest: str = ""
    """The text that follows a run-in heading on the same line."""
    number: int = 0
    """The number of a top-level section, if it has one."""


def split_paper(text: str) -> Paper:
    opening: list[str] = []
    sections: list[str] = []
    foreign_depth: int | None = None
    for heading, content in _parts(text):
        if foreign_depth is not None and heading.depth <= foreign_depth:
            foreign_depth = None
        before_any_prose = not sections and not any(map(_has_prose, opening[-3:]))
        if _is("abstract", heading.title) and len(sections) <= 1:
            opening.append(content)
        elif before_any_prose and not _is("body", heading.title) and len(opening) < _TITLE_PARTS:
            opening += [heading.title, content]
        elif _is("last", heading.title):
            break  # Numbered entries of a bibliography look like headings.
        elif foreign_depth is not None:
            if _is("own", heading.title):
                sections.append(content)
        elif _is("foreign", heading.title):
            foreign_depth = heading.depth
        elif heading.depth == _RUN_IN_DEPTH and not sections and not _is("body", heading.title):
            opening.append(content)  # A structured abstract: "Methods: ...", "Results: ...".
        else:
            sections.append(content)
    return _with_bounded_abstract("•".join(opening), sections)


def _parts(text: str) -> Iterator[tuple[_Heading, str]]:
    """Each heading with the text under it. What precedes the first has an empty heading."""
    current = _Heading(1, "")
    lines: list[str] = []
    section_number = 0
    for line in text.splitlines():
        heading = _heading(line.strip())
        # A number that goes backwards belongs to a list or a footnote.
        if heading is None or 0 < heading.number <= section_number:
            lines.append(line)
            continue
        yield current, "\n".join(lines)
        current, lines = heading, [heading.rest]
        if heading.number <= section_number + _MAX_NUMBER_STEP:
            section_number = max(section_number, heading.number)
    yield current, "\n".join(lines)


def _with_bounded_abstract(opening: str, sections: list[str]) -> Paper:
    if not opening.strip("•\n ") and sections:
        opening, *sections = sections
    if len(opening) <= _MAX_ABSTRACT_LENGTH:
        return Paper(opening, sections)
    end = opening.rfind(".", 0, _MAX_ABSTRACT_LENGTH) + 1 or _MAX_ABSTRACT_LENGTH
    return Paper(opening[:end], [opening[end:], *sections])


def _has_prose(text: str) -> bool:
    return _END_OF_PROSE.search(text) is not None


def _is(kind: str, title: str) -> bool:
    return any_of(load_cues("voice")["headings"][kind]).search(title.lower()) is not None


def _is_standard(title: str) -> bool:
    """Without a number or markup, only a customary title marks a line as a heading."""
    return any_of(load_cues("voice")["headings"]["standard"]).fullmatch(title.lower()) is not None


def _heading(line: str) -> _Heading | None:
    if marked := _MARKDOWN.fullmatch(line):
        return _Heading(len(marked[1]), marked[2])
    if marked := _LATEX.fullmatch(line):
        return _Heading(1 + marked[1].count("sub"), marked[2])
    line = line.replace("**", "")
    number = _NUMBER.match(line)
    title = line[number.end() :] if number else line
    if number and _looks_like_title(title):
        return _numbered(number[1], title)
    if title[:1].isupper() and _is_standard(title):
        return _Heading(1, title)
    if (run_in := _RUN_IN.match(title)) and _is_standard(run_in[1].strip()):
        return _Heading(_RUN_IN_DEPTH, run_in[1], title[run_in.end() :])
    return None


def _numbered(label: str, title: str) -> _Heading:
    if label.isdecimal():
        return _Heading(1, title, number=int(label))
    if label in _ROMAN:
        return _Heading(1, title, number=1 + _ROMAN.index(label))
    return _Heading(max(2, 1 + label.count(".")), title)


def _looks_like_title(title: str) -> bool:
    """Tell a heading from a list item, a table row or a line that starts with a number."""
    return (
        len(title) <= _MAX_HEADING_LENGTH
        and 1 <= len(title.split()) <= 9
        and not re.search(r"[.,;=%]|\d\d|-$|^(?:We|Our)\b.{25}", title)
    )
