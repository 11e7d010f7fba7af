"""The catalogued attacks that are most like a new one."""

import math
import re
from collections import Counter

from advgen.knowledge.catalogue.entries import Entry

NEAREST = 5


def nearest(facts: set[str], text: str, entries: list[Entry]) -> list[Entry]:
    """By shared options and shared words, where rare ones count for more."""
    by_facts = _similarities(facts, [_facts(entry) for entry in entries])
    described = [_words(" ".join([e.name, *e.aliases, e.title, e.summary])) for e in entries]
    by_words = _similarities(_words(text), described)
    # Two texts share far fewer of their words than of their options.
    scores = [fact + 3 * word for fact, word in zip(by_facts, by_words, strict=True)]
    best = sorted(range(len(entries)), key=lambda place: -scores[place])[:NEAREST]
    return [entries[place] for place in best if scores[place]]


def _facts(entry: Entry) -> set[str]:
    return {fact for each in entry.settings for fact in (each.task, *each.options, *each.norms)}


def _words(text: str) -> set[str]:
    """Cut to their first letters, so that `optimises` meets `optimization`."""
    return {word[:6] for word in re.findall(r"\w{3,}", text.casefold())}


def _similarities(new: set[str], known: list[set[str]]) -> list[float]:
    """Cosines, with each term weighted by its inverse document frequency."""
    counts = Counter(term for terms in known for term in terms)
    squares = {term: math.log(len(known) / count) ** 2 for term, count in counts.items()}

    def weight(terms: set[str]) -> float:
        return math.fsum(squares.get(term, 0) for term in terms)

    own = weight(new)
    return [weight(new & terms) / (math.sqrt(own * weight(terms)) or 1) for terms in known]
