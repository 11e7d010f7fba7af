"""Choosing the blocks that fit a threat model and its pins."""
