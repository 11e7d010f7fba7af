"""From a plan to the text of a standalone module."""
