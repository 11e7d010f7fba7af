"""Reading the Turtle files."""

import json
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from rdflib import Graph

FOLDER = Path(__file__).parent
TASK_FILES = sorted((FOLDER / "tasks").glob("*.ttl"))
BLOCK_FILES = [*sorted((FOLDER / "blocks").rglob("*.ttl")), *TASK_FILES]

Description = defaultdict[str, list[str]]


def load(paths: Iterable[Path]) -> Graph:
    graph = Graph(bind_namespaces="none")
    for path in paths:
        encoding = json.detect_encoding(path.read_bytes())  # UTF-8, -16 or -32
        graph.parse(data=path.read_text(encoding=encoding), format="turtle")
    return graph


def local_name(iri: str) -> str:
    """The part after the namespace: `scope.universal` for `urn:advgen:scope.universal`."""
    return iri.rpartition("#")[2].rpartition(":")[2].rpartition("/")[2]


def describe(graph: Graph) -> dict[str, Description]:
    """Each subject's IRI with its properties by local name; values are sorted, so runs agree."""
    subjects: dict[str, Description] = defaultdict(lambda: defaultdict(list))
    for subject, predicate, value in sorted(tuple(map(str, triple)) for triple in graph):
        subjects[subject][local_name(predicate)].append(value)
    return dict(subjects)


def of_type(subjects: dict[str, Description], *types: str) -> dict[str, Description]:
    """The subjects of the given types, by local name."""
    return {
        local_name(iri): about
        for iri, about in subjects.items()
        if names(about["type"]).intersection(types)
    }


def names(iris: Iterable[str]) -> frozenset[str]:
    return frozenset(map(local_name, iris))


@cache
def tasks() -> dict[str, Description]:
    """What each task's file says of its option, by the name of the task."""
    options = of_type(describe(load(TASK_FILES)), "Option")
    ordered = sorted(options.items(), key=lambda option: int(option[1]["order"][0]))
    return {name.removeprefix("task."): about for name, about in ordered}
