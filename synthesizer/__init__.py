"""From a spec to the source of an attack. Nothing here imports torch."""
