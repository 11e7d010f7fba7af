"""Citations for catalogue entries."""

import re
from collections.abc import Iterable
from urllib.parse import quote

from advgen.knowledge.catalogue.entries import Entry

# BibTeX counts braces even after a backslash, so they are spelt out.
_AS_TEXT = str.maketrans(
    {character: "\\" + character for character in "&%$#_"}
    | {"{": r"\textbraceleft{}", "}": r"\textbraceright{}", "\\": r"\textbackslash{}"}
    | {"~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
)


def bibtex(entries: Iterable[Entry]) -> str:
    """One record for each paper, however many of its attacks are listed."""
    papers: dict[str, Entry] = {}
    for entry in entries:
        papers.setdefault(entry.arxiv or entry.doi or entry.id, entry)
    return "\n".join(map(_record, papers.values()))


def _record(entry: Entry) -> str:
    fields = {
        "title": "{" + entry.title.translate(_AS_TEXT) + "}",
        "author": " and ".join(entry.authors).translate(_AS_TEXT),
        "year": entry.year,
        "eprint": entry.arxiv,
        "archivePrefix": entry.arxiv and "arXiv",
        "doi": entry.doi and quote(entry.doi, safe="/():;"),
    }
    lines = "".join(f"  {name} = {{{value}}},\n" for name, value in fields.items() if value)
    key = re.sub(r"[^A-Za-z0-9-]", "-", entry.id)
    return f"@misc{{{key}-{entry.year},\n{lines}}}\n"
