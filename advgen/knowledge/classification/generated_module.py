"""The threat model that a generated module states. Its source is parsed, never run."""

import ast
import re
import warnings
from collections.abc import Iterator
from typing import Any

import yaml

from advgen.knowledge.catalogue.entries import DATA_SUFFIXES
from advgen.ontology.checking import check
from advgen.ontology.spec import Spec
from advgen.ontology.taxonomy import options
from advgen.synthesizer.source.header import BANNER

_PARAGRAPH = re.compile(r"^(Threat model|Strategy): (.*(?:\n {4}.*)*)", re.MULTILINE)
_PHRASE = re.compile(r"([a-z-]+)( known| used)?(?: \((.*)\))?")
_VALUE = re.compile(r"(?:^|, )([a-z-]+) (\[[\d\s,\[\]-]{0,400}\]|[\w./+-]+)(?=, [a-z]|$)")


def is_generated(source: str) -> bool:
    return BANNER in source


def read_module(source: str) -> tuple[str, Spec, list[tuple[str, str]]]:
    """Its title, its spec without any maps or long lists, and the words behind each option id."""
    docstring = _docstring(source)
    paragraphs = {label: " ".join(text.split()) for label, text in _PARAGRAPH.findall(docstring)}
    if len(paragraphs) < 2:
        raise ValueError("the module's docstring no longer states its threat model and strategy")
    plain: dict[str, dict[str, Any]] = {}
    supports = []
    for label, text in paragraphs.items():
        for option_id, values, phrase in _phrases(text):
            option = options()[option_id]
            plain.setdefault(option.dimension, {})[option.name] = values
            supports.append((option_id, f"{label}: {phrase}"))
    verdict = check(plain)
    if not verdict.valid:
        raise ValueError(f"the module's threat model is not valid: {verdict.errors[0]}")
    return docstring.splitlines()[0], verdict.spec, supports


def _docstring(source: str) -> str:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.get_docstring(ast.parse(source), clean=False) or ""
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise ValueError(f"the module is not valid Python: {error}") from error


def _phrases(text: str) -> Iterator[tuple[str, dict[str, Any], str]]:
    ids = {
        each.name + DATA_SUFFIXES.get(each.dimension, ""): each.id for each in options().values()
    }
    for phrase in text.split("; "):
        parts = _PHRASE.fullmatch(phrase)
        if not parts or (name := parts[1] + (parts[2] or "")) not in ids:
            raise ValueError(f"the module's threat model names no option in {phrase[:60]!r}")
        try:
            values = {key: yaml.safe_load(value) for key, value in _VALUE.findall(parts[3] or "")}
        except (yaml.YAMLError, RecursionError) as error:
            raise ValueError(
                f"the module's threat model cannot be read at {phrase[:60]!r}"
            ) from error
        yield ids[name], values, phrase
