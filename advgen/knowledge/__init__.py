"""The knowledge base: which attacks fit a threat model, and where an attack belongs."""
