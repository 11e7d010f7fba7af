"""The Jinja templates hold the wiring of a generated module, the blocks its logic."""
