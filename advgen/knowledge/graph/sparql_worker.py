"""The process that answers one SPARQL query: a JSON request comes in, and a JSON reply goes out."""

import faulthandler
import json
import sys
from collections.abc import Iterator
from typing import Any

from pyparsing import ParseResults
from rdflib import Graph, Literal
from rdflib.plugins.sparql.algebra import translateQuery
from rdflib.plugins.sparql.parser import parseQuery
from rdflib.plugins.sparql.parserutils import CompValue

from advgen.knowledge.graph.exports import whole_graph

# The only parts of a query that make rdflib open an address or a file.
_OUTWARD = {"ServiceGraphPattern": "SERVICE", "DatasetClause": "FROM"}


def main() -> None:
    request = json.load(sys.stdin)
    graph = whole_graph(request["catalogues"])
    # This timer needs no interpreter lock, and ends the process even if its parent is gone.
    faulthandler.dump_traceback_later(request["seconds"], exit=True)
    try:
        reply = json.dumps(answer(request["text"], graph))
    except ValueError as error:
        reply = json.dumps({"error": str(error)})
    print(reply)


def answer(text: str, graph: Graph) -> dict[str, Any]:
    parsed = _parse(text)
    try:
        result = graph.query(translateQuery(parsed, initNs=dict(graph.namespaces())))
        if result.type == "ASK":
            return {"answer": bool(result.askAnswer)}
        rows: list[Any] = list(result) if result.type == "SELECT" else sorted(result.graph or ())
    except Exception as error:
        raise ValueError(f"the SPARQL query failed: {error}") from error
    columns = ["subject", "predicate", "object"] if result.vars is None else map(str, result.vars)
    prefixes = {prefix: str(iri) for prefix, iri in graph.namespaces()}
    plain = [[_plain(term, prefixes) for term in row] for row in rows]
    return {"columns": list(columns), "rows": plain}


def _parse(text: str) -> ParseResults:
    try:
        parsed = parseQuery(text)  # its grammar has no updates
    except Exception as error:  # rdflib raises plain Exception too
        kinds = "SELECT, ASK, CONSTRUCT or DESCRIBE"
        raise ValueError(f"not a SPARQL query that only reads ({kinds}): {error}") from error
    if outward := _OUTWARD.keys() & set(_part_names(parsed)):
        raise ValueError(
            f"{_OUTWARD[min(outward)]} is refused, because a query sees only advgen's own graph."
            " To add your own attacks to it, use --catalogue."
        )
    return parsed


def _part_names(tree: Any) -> Iterator[str]:
    if isinstance(tree, CompValue):
        yield tree.name
        tree = list(tree.values())
    if isinstance(tree, list | tuple | ParseResults):
        for branch in tree:
            yield from _part_names(branch)


def _plain(term: Any, prefixes: dict[str, str]) -> Any:
    if term is None:
        return None
    if isinstance(term, Literal):
        return term.value if isinstance(term.value, bool | int) else str(term)
    known = [(len(iri), prefix) for prefix, iri in prefixes.items() if str(term).startswith(iri)]
    if not known:
        return str(term)
    length, prefix = max(known)
    return f"{prefix}:{term[length:]}"


if __name__ == "__main__":
    main()
