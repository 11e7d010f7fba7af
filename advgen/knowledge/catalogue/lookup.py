"""The published attacks: those that ship with advgen, and those in a user's own files."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from functools import cache, partial
from pathlib import Path

from advgen.knowledge.cache import Cached
from advgen.knowledge.catalogue.entries import ARXIV_ID, CatalogueError, Entry, read_entries
from advgen.ontology.spelling import Vocabulary, fold
from advgen.ontology.turtle import FOLDER
from advgen.synthesizer.presets import preset_names

Catalogues = Iterable[str | os.PathLike[str]] | str | os.PathLike[str]

FILES = sorted((FOLDER / "catalogue").glob("*.ttl"))
BUILT_IN = Cached("catalogue", partial(read_entries, FILES))

_ARXIV = re.compile(
    rf"(?:arxiv:? ?|(?:https?://)?(?:www\.)?arxiv\.org/\w+/)?({ARXIV_ID})(?:v\d+)?(?:\.pdf|/)?",
    re.IGNORECASE,
)
_DOI = re.compile(r"(?:doi:? ?|(?:https?://)?doi\.org/)?(10\.\d+/\S+)", re.IGNORECASE)


def own_files(catalogues: Catalogues) -> list[Path]:
    listed = [catalogues] if isinstance(catalogues, str | os.PathLike) else catalogues
    paths = list(dict.fromkeys(map(Path, listed)))
    if missing := [path for path in paths if not path.is_file()]:
        raise CatalogueError(f"cannot read the catalogue {missing[0]}: there is no such file")
    return paths


def load_catalogue(catalogues: Catalogues = ()) -> list[Entry]:
    entries = list(_built_in())
    for path in own_files(catalogues):
        cached = Cached("own-catalogue", partial(read_entries, [path]), [path])
        entries += map(Entry.of, cached.get())
    if twice := [name for name, n in Counter(entry.id for entry in entries).items() if n > 1]:
        raise CatalogueError(
            f"the catalogue has an attack with the id {twice[0]} already; give yours another id"
        )
    return entries


@cache
def _built_in() -> tuple[Entry, ...]:
    return tuple(map(Entry.of, BUILT_IN.get()))


def identifier_in(text: str) -> str | None:
    """The arXiv id or DOI that the whole text spells, with or without its address."""
    found = _ARXIV.fullmatch(text.strip()) or _DOI.fullmatch(text.strip())
    return found[1].lower() if found else None


def look_up(name: str, entries: list[Entry]) -> list[Entry]:
    """By name, alias, preset, title, arXiv id or DOI. One paper may hold several attacks."""
    if identifier := identifier_in(name):
        return [each for each in entries if identifier in (each.arxiv, (each.doi or "").lower())]
    if not (typed := fold(name)):
        return []
    named = [each for each in entries if typed in (fold(each.name), fold(each.id))]
    if named := named or [e for e in entries if typed in map(fold, [*e.aliases, e.title])]:
        return named
    preset = preset_names().find(name)
    return [each for each in entries if preset and each.preset == preset]


def unknown(name: str, entries: list[Entry]) -> ValueError:
    if identifier := identifier_in(name):
        return ValueError(
            f"{identifier} is not in the catalogue, and advgen does not download papers. "
            "Pass the paper's abstract or its file instead."
        )
    spellings: dict[str, list[str]] = {each: [] for each in preset_names().names}
    spellings |= {each.name: each.aliases for each in entries}
    return ValueError(Vocabulary("attack", spellings).complaint(name))
