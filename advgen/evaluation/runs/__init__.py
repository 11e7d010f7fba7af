"""A whole run: its shards, their storage, and the figures that are pooled from them."""
