"""Optimisers that follow a gradient within a given ball."""
