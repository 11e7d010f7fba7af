"""Matching what people type to the names that advgen knows."""

import difflib
import re
import reprlib
import unicodedata
from collections.abc import Iterable, Mapping


def fold(text: object) -> str:
    """Drop what does not tell names apart: letter case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", str(text)).casefold())


class Vocabulary:
    """A set of names, each with any number of other spellings."""

    def __init__(self, kind: str, names: Mapping[str, Iterable[str]] | Iterable[str]) -> None:
        spellings = names if isinstance(names, Mapping) else dict.fromkeys(names, ())
        self.kind = kind
        self.names = list(spellings)
        self._folded = {fold(each): name for name in spellings for each in (*spellings[name], name)}

    def find(self, word: object) -> str | None:
        return self._folded.get(fold(word)) if isinstance(word, str) else None

    def __getitem__(self, word: object) -> str:
        """The name that `word` spells; a ValueError says what might have been meant."""
        name = self.find(word)
        if name is None:
            raise ValueError(self.complaint(word))
        return name

    def complaint(self, word: object) -> str:
        unknown = f"unknown {self.kind} {reprlib.repr(word)}"
        typed = fold(word)[:100]
        holders = {name for each, name in self._folded.items() if len(typed) > 3 and typed in each}
        if 1 < len(holders) < 8:
            return f"{unknown}; did you mean {' or '.join(n for n in self.names if n in holders)}?"
        close = difflib.get_close_matches(typed, self._folded, n=1)
        if meant := [self._folded[each] for each in close] or list(holders):
            return f"{unknown}; did you mean {meant[0]}?"
        if not self.names:
            return f"{unknown}; there are none"
        more = ", ..." if len(self.names) > 20 else ""
        return f"{unknown}; choose from {', '.join(self.names[:20])}{more}"
