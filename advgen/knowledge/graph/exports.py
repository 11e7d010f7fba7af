"""The whole ontology as one RDF graph, and its exports."""

from rdflib import Graph

from advgen.knowledge.catalogue.lookup import Catalogues, load_catalogue, own_files
from advgen.ontology import turtle
from advgen.ontology.spelling import Vocabulary

FORMATS = Vocabulary("format", {"turtle": ["ttl"], "json-ld": ["json"]})


def whole_graph(catalogues: Catalogues = ()) -> Graph:
    files = own_files(catalogues)
    load_catalogue(files)  # so that no entry gets in unchecked
    return turtle.load([*sorted(turtle.FOLDER.rglob("*.ttl")), *files])


def export(format: str = "turtle", catalogues: Catalogues = ()) -> str:
    """Taxonomy, rules, blocks, mappings and catalogue, as `turtle` or `json-ld`."""
    format, graph = FORMATS[format], whole_graph(catalogues)
    context = {prefix: str(iri) for prefix, iri in graph.namespaces() if prefix}
    return graph.serialize(format=format, context=context)
