"""Blocks and helpers that serve all optimisers: readers, targets, objectives and keepers."""
