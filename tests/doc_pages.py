"""Reading the Markdown pages: their examples, links and anchors."""

import itertools
import re
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = next(each for each in Path(__file__).parents if (each / "pyproject.toml").exists())
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


@dataclass
class Block:
    language: str
    text: str
    line: int
    saved_as: str | None


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def blocks(page):
    introduction = ""
    for token in tokens(page):
        if token.type == "inline":
            introduction = token.content
        elif token.type == "fence":
            saved = re.findall(r"\b[Ss]ave\s[^`]*?\bas\s+`([^`]+)`", introduction)
            language = token.info.partition(" ")[0]
            yield Block(language, token.content, token.map[0] + 1, saved[-1] if saved else None)
            introduction = ""


def commands(block):
    """Each command of a shell block, with the output that the page shows for it."""
    text = block.text.replace("\\\n", " ")
    if block.language == "console":
        return re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", text, re.MULTILINE)
    return [(line, "") for line in text.splitlines()]


def links(page):
    for token in tokens(page):
        for child in token.children or ():
            if target := child.attrGet("href") or child.attrGet("src"):
                yield target


def anchors(page):
    """As GitHub makes them from headings."""
    found, parsed = [], tokens(page)
    for opening, title in itertools.pairwise(parsed):
        if opening.type == "heading_open":
            words = "".join(child.content for child in title.children)
            found.append(re.sub(r"[^\w\- ]", "", words.lower()).replace(" ", "-"))
    repeats = {f"{name}-{n}" for name in found for n in range(1, found.count(name))}
    return {*found, *repeats}
