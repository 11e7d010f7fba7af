"""The whole ontology as one RDF graph: SPARQL over it, and exports."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pyparsing import ParseResults
from rdflib import Graph, Literal
from rdflib.plugins.sparql.algebra import translateQuery
from rdflib.plugins.sparql.parser import parseQuery
from rdflib.plugins.sparql.parserutils import CompValue

from advgen.knowledge.catalogue import Catalogues, load_catalogue, own_files
from advgen.ontology import turtle
from advgen.ontology.spelling import Vocabulary

FORMATS = Vocabulary("format", {"turtle": ["ttl"], "json-ld": ["json"]})
# The only parts of a query that make rdflib open an address or a file.
_OUTWARD = {"ServiceGraphPattern": "SERVICE", "DatasetClause": "FROM"}


@dataclass(frozen=True)
class Table:
    columns: list[str]
    rows: list[list[Any]]


def whole_graph(catalogues: Catalogues = ()) -> Graph:
    files = own_files(catalogues)
    load_catalogue(files)  # so that no entry gets in unchecked
    return turtle.load([*sorted(turtle.FOLDER.rglob("*.ttl")), *files])


def export(format: str = "turtle", catalogues: Catalogues = ()) -> str:
    """Taxonomy, rules, blocks, mappings and catalogue, as `turtle` or `json-ld`."""
    format, graph = FORMATS[format], whole_graph(catalogues)
    context = {prefix: str(iri) for prefix, iri in graph.namespaces() if prefix}
    return graph.serialize(format=format, context=context)


def sparql(text: str, catalogues: Catalogues = ()) -> Table | bool:
    """Run a SELECT, ASK, CONSTRUCT or DESCRIBE query. The ontology's prefixes are declared."""
    try:
        parsed = parseQuery(text)  # its grammar has no updates
    except Exception as error:  # rdflib raises plain Exception too
        kinds = "SELECT, ASK, CONSTRUCT or DESCRIBE"
        raise ValueError(f"not a SPARQL query that only reads ({kinds}): {error}") from error
    if outward := _OUTWARD.keys() & set(_part_names(parsed)):
        raise ValueError(f"{_OUTWARD[min(outward)]} is refused: a query sees the local graph only")
    graph = whole_graph(catalogues)
    prefixes = dict(graph.namespaces())
    try:
        result = graph.query(translateQuery(parsed, initNs=prefixes))
        if result.type == "ASK":
            return bool(result.askAnswer)
        rows: list[Any] = list(result) if result.type == "SELECT" else sorted(result.graph or ())
    except Exception as error:
        raise ValueError(f"the SPARQL query failed: {error}") from error
    columns = ["subject", "predicate", "object"] if result.vars is None else map(str, result.vars)
    return Table(list(columns), [[_plain(term, graph) for term in row] for row in rows])


def _part_names(tree: Any) -> Iterator[str]:
    if isinstance(tree, CompValue):
        yield tree.name
        tree = list(tree.values())
    if isinstance(tree, list | tuple | ParseResults):
        for branch in tree:
            yield from _part_names(branch)


def _plain(term: Any, graph: Graph) -> Any:
    if isinstance(term, Literal):
        return term.value if isinstance(term.value, bool | int) else str(term)
    known = [(len(iri), prefix) for prefix, iri in graph.namespaces() if str(term).startswith(iri)]
    if not known:
        return None if term is None else str(term)
    length, prefix = max(known)
    return f"{prefix}:{term[length:]}"
