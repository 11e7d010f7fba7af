"""Cut text into sentences, and reduce a sentence to the spelling that cues are written in."""

import re
import textwrap
import unicodedata

# Patterns only ever see one sentence, so this bound keeps the whole reading linear in the text.
_MAX_SENTENCE_LENGTH = 800
_MAX_WORD_LENGTH = 80

_BROKEN_WORD = re.compile(r"(?<=[a-z])-[ \r]?\n\s{0,8}(?=[a-z])")
_ABBREVIATIONS = ("e.g", "i.e", "et al", "vs", "cf", "Fig", "Eq", "Sec", "Tab", "w.r.t", "a.k.a")
_SENTENCE_END = re.compile(
    r"(?<=[.!?])"
    + "".join(rf"(?<!\b{re.escape(short)}\.)" for short in _ABBREVIATIONS)
    # Abstracts often lose the space after a full stop, and lists often have no full stop.
    + r"(?: (?=[^a-z])|(?<=[a-z]{2}\.)(?=[A-Z][a-z]))|•"
)
_LIST_ITEM = re.compile(r"^ {0,8}[-*+] ", re.MULTILINE)

_SPELLINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"https?://\S+", " "),
        (r"\\cite\w{0,8}\{[^}]{0,200}\}", "[0]"),
        (r"\\ell", "l"),
        (r"\\infty|∞", "inf"),
        (r"\\(?:math|text)[a-z]{0,4}|\\emph|[\\${}*`\"“”^]", ""),
        (r"n['\u2019]t\b", " not"),
        (r"[-\u2010-\u2014_/~]", " "),
        (r"\s+", " "),
        (r"\bl ?(?:inf(?:inity|ty)?)\b", "linf"),
        (r"\bl ([012p])\b", r"l\1"),
        (r"\b(white|black)box", r"\1 box"),
        (r"\bnon ?target(?:ed)?\b|\bun ?target(?:ed)?\b", "untargeted"),
    )
]


def split_sentences(text: str) -> list[str]:
    """The sentences as written, except that line breaks and their hyphens are undone."""
    words = _LIST_ITEM.sub("•", _BROKEN_WORD.sub("", text)).split()
    flowing = " ".join(word[:_MAX_WORD_LENGTH] for word in words)
    return [
        piece for sentence in _SENTENCE_END.split(flowing) for piece in _bounded(sentence.strip())
    ]


def _bounded(sentence: str) -> list[str]:
    if len(sentence) > _MAX_SENTENCE_LENGTH:
        return textwrap.wrap(sentence, _MAX_SENTENCE_LENGTH, break_on_hyphens=False)
    return [sentence] if sentence else []


def normalise(sentence: str) -> str:
    """Lower case, no markup, spaces for hyphens, and norms spelt l0, l1, l2, linf and lp."""
    text = unicodedata.normalize("NFKC", sentence).lower()
    for pattern, replacement in _SPELLINGS:
        text = pattern.sub(replacement, text)
    return text.strip()
