"""The ontology as an RDF graph: exports, SPARQL, and the links to security frameworks."""
