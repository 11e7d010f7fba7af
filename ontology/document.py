"""Reading a spec's YAML or JSON into plain data, with the line of every key."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from advgen.ontology.findings import Finding, SpecError

MAX_BYTES = 1_000_000
MAX_DEPTH = 32
MAX_NODES = 100_000  # counted with aliases expanded

# YAML stumbles over these with a message that does not name them, often on a later line.
_USUAL_SLIPS = {
    "```": "remove the Markdown fence",
    " *\t": "indent with spaces, not tabs",
    r"\s*/[/*]": "a comment starts with #",
}

Location = tuple[Any, ...]
Source = Mapping[str, Any] | str | os.PathLike[str]


@dataclass
class Document:
    data: Any
    folder: Path = field(default_factory=Path)  # file names in the spec are relative to it
    lines: dict[Location, int] = field(default_factory=dict)
    duplicates: list[Finding] = field(default_factory=list)
    blanks: set[Location] = field(default_factory=set)  # keys with nothing after the colon

    def line(self, location: Location) -> int | None:
        """The line of `location`, or of the nearest thing around it."""
        around = (location[:length] for length in range(len(location), 0, -1))
        return next((self.lines[each] for each in around if each in self.lines), None)


def is_text(source: str) -> bool:
    """Whether a string is a spec itself, rather than the name of a file or of a preset."""
    return "\n" in source or ": " in source or source.lstrip().startswith("{")


def read_document(source: Source) -> Document:
    if isinstance(source, Mapping):
        return Document(source)
    if isinstance(source, str) and is_text(source):
        return _parse(source.encode(errors="replace"), Path())
    if not isinstance(source, str | os.PathLike):
        raise SpecError(f"a spec is a mapping, YAML or a file, not {type(source).__name__}")
    try:
        with open(source, "rb") as file:
            return _parse(file.read(MAX_BYTES + 1), Path(source).parent)
    except OSError as error:
        raise SpecError(f"cannot read {source}: {error.strerror}") from error


def _parse(content: bytes, folder: Path) -> Document:
    if len(content) > MAX_BYTES:
        raise SpecError(f"a spec may have at most {MAX_BYTES:,} bytes; put large maps in files")
    document = Document({}, folder)
    try:
        # Text that is pasted from a web page brings no-break spaces along.
        text = content.decode(json.detect_encoding(content)).replace("\xa0", " ")
        if not text.strip():
            raise SpecError("the spec is empty; write {} to leave everything open")
        _check_size(text)
        root = yaml.compose(text, yaml.CSafeLoader)
        if root is not None:
            document.data = _construct(root, (), document)
    except yaml.MarkedYAMLError as error:
        raise SpecError([_syntax_error(error, text)]) from error
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        message = "the spec is not UTF-8 or UTF-16 text"
        raise SpecError([Finding(message, line, fix="save the file as UTF-8")]) from error
    except yaml.YAMLError as error:
        raise SpecError(f"the spec is not plain text: {str(error).splitlines()[0]}") from error
    return document


def _syntax_error(error: yaml.MarkedYAMLError, text: str) -> Finding:
    line = error.problem_mark.line + 1 if error.problem_mark else None
    problem = ", ".join(filter(None, [error.context, error.problem]))
    is_json = text.lstrip().startswith("{")  # in which tabs are fine
    for number, words in enumerate(text.splitlines()[:line], 1):
        for slip, fix in _USUAL_SLIPS.items():
            if re.match(slip, words.expandtabs() if is_json else words):
                return Finding("not valid YAML or JSON", number, fix=fix)
    return Finding(f"not valid YAML or JSON: {problem}", line)


def _check_size(text: str) -> None:
    """Walk the events, so that neither deep nesting nor an alias bomb is ever built."""
    total = 0
    anchored: dict[str | None, int] = {}
    open_collections: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, yaml.CSafeLoader):
        if isinstance(event, yaml.AliasEvent):
            is_recursive = any(anchor == event.anchor for anchor, _ in open_collections)
            total += MAX_NODES if is_recursive else anchored.get(event.anchor, 1)
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = open_collections.pop()
            anchored[anchor] = total - start
        else:
            if isinstance(event, yaml.CollectionStartEvent):
                open_collections.append((event.anchor, total))
            total += 1
        if len(open_collections) > MAX_DEPTH:
            raise SpecError(f"a spec may nest at most {MAX_DEPTH} levels deep")
        if total > MAX_NODES:
            raise SpecError(f"a spec may hold at most {MAX_NODES:,} values, aliases expanded")


def _construct(node: yaml.Node, location: Location, document: Document) -> Any:
    if len(location) > MAX_DEPTH:
        raise SpecError(f"a spec may nest at most {MAX_DEPTH} levels deep")
    if isinstance(node, yaml.SequenceNode):
        for position, item in enumerate(node.value):
            document.lines[*location, position] = item.start_mark.line + 1
        return [_construct(item, (*location, i), document) for i, item in enumerate(node.value)]
    if not isinstance(node, yaml.MappingNode):
        return _scalar(node)
    mapping = {}
    for key_node, value_node in node.value:
        key, line = key_node.value, key_node.start_mark.line + 1
        if not isinstance(key, str):
            raise SpecError([Finding("a key must be a name, not a list or a mapping", line)])
        if key in mapping:
            first = document.lines[*location, key]
            document.duplicates.append(
                Finding(f"duplicate key {key!r}, first given on line {first}", line)
            )
            continue
        document.lines[*location, key] = line
        if value_node.value == "" and value_node.tag.endswith(":null"):
            document.blanks.add((*location, key))
        mapping[key] = _construct(value_node, (*location, key), document)
    return mapping


def _scalar(node: yaml.Node) -> Any:
    kind = node.tag.rpartition(":")[2]
    # YAML 1.1 reads 010 as eight and 1:30 as ninety, which nobody who types them means.
    if kind == "timestamp" or (kind == "int" and ":" in node.value):
        return node.value
    try:
        if kind == "int" and node.value.isdecimal():
            return int(node.value)
        return yaml.constructor.SafeConstructor().construct_object(node)
    except (ValueError, KeyError) as error:
        line = node.start_mark.line + 1
        raise SpecError([Finding(f"{node.value[:40]!r} is not a valid {kind}", line)]) from error
