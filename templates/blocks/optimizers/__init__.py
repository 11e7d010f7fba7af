"""Optimisers. Each is a generator that yields after every step.

Finished rows are dropped at a yield, so a tensor that outlives a step must be a column of `rows`
or of a table that `rows` tracks.
"""
