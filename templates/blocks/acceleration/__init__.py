"""Cheaper passes through a network."""
