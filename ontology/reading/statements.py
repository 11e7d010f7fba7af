"""Work out what each sentence says about the authors' own work."""

import re
from dataclasses import dataclass

from advgen.ontology.reading.cues import any_of, load_cues
from advgen.ontology.reading.sentences import normalise, split_sentences

# Stands where words were cut out. The gaps in a cue do not cross it.
_CUT = " ; "
_CLAUSE_BREAK = re.compile(r"[,;:] ")
_CITATION = re.compile(r"\[\d[\d, ]{0,30}\]|\bet al\b|\b(?:19|20)\d\d[a-z]?\)")


@dataclass(frozen=True)
class Statement:
    """A sentence about the authors' own work. Both parts are in normalised spelling."""

    sentence: str
    affirmed: str
    """What is left without comparisons, prior work and negated phrases."""
    denied: str
    """The negated phrases, which can be evidence too: "without any training data"."""


def abstract_statements(text: str) -> list[Statement]:
    """An abstract gives background first; from the first "we" on it is about its own work."""
    sentences = [(sentence, normalise(sentence)) for sentence in split_sentences(text)]
    start = next((i for i, (_, words) in enumerate(sentences) if _has("own", words)), 0)
    statements = []
    about_others = False
    for sentence, words in sentences[start:]:
        about_others = not _has("own", words) and (
            _is_about_others(words) or (about_others and _has("continuation", words))
        )
        if not about_others:
            statements.append(_statement(sentence, words))
    return statements


def body_statements(text: str) -> list[Statement]:
    """A body mixes voices freely, so a sentence counts only if it names the authors' work."""
    sentences = ((sentence, normalise(sentence)) for sentence in split_sentences(text))
    return [
        _statement(sentence, words)
        for sentence, words in sentences
        if _has("first-person", words) and not _has("aside", words)
    ]


def _pattern(kind: str) -> re.Pattern[str]:
    return any_of(load_cues("voice")[kind])


def _has(kind: str, words: str) -> bool:
    return _pattern(kind).search(words) is not None


def _is_about_others(words: str) -> bool:
    words = _pattern("comparison").sub(_CUT, words)
    return _has("prior", words) or _CITATION.search(words) is not None


def _statement(sentence: str, words: str) -> Statement:
    words = _pattern("comparison").sub(_CUT, _without_preamble(words))
    words = _pattern("not-negation").sub("", words)
    negation = _pattern("negation")
    return Statement(sentence, negation.sub(_CUT, words), _CUT.join(negation.findall(words)))


def _without_preamble(words: str) -> str:
    """Drop the clauses that set the authors apart from others: "Unlike X, Y and Z, we ..."."""
    own = _pattern("own").search(words)
    if own is None:
        return words
    preamble, claim = words[: own.start()], words[own.start() :]
    if _has("contrast", preamble) or _is_about_others(preamble):
        preamble = ""
    first, *others = _CLAUSE_BREAK.split(claim)
    kept = [clause for clause in others if not _pattern("prior-clause").match(clause)]
    return preamble + ", ".join([first, *kept])
