"""Load the cue files and compile their patterns."""

import re
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import yaml

_FOLDER = Path(__file__).parent
_TERM = re.compile(r"<([a-z-]+)>")
_SHORT_GAP = r" (?:[^ ;:]+ ){0,3}"
_LONG_GAP = r" (?:[^ ;:]+ ){0,8}"


@cache
def load_cues(name: str) -> Mapping[str, Any]:
    """The content of `<name>.yaml`."""
    # Some builds of PyYAML lack the C loader; the other one is only slower.
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    cues: Mapping[str, Any] = yaml.load((_FOLDER / f"{name}.yaml").read_bytes(), Loader=loader)
    return cues


def any_of(phrases: str | Iterable[str]) -> re.Pattern[str]:
    """A pattern for any of the phrases as whole words. `terms.yaml` describes the notation."""
    return _compile(phrases if isinstance(phrases, str) else "|".join(phrases))


@cache
def _compile(source: str) -> re.Pattern[str]:
    return re.compile(rf"(?<!\w)(?:{_expand(source)})(?!\w)")


def _expand(source: str) -> str:
    terms = load_cues("terms")
    source = source.replace(" ... ", _LONG_GAP).replace(" .. ", _SHORT_GAP)
    return _TERM.sub(lambda term: f"(?:{_expand('|'.join(terms[term[1]]))})", source)
