"""The taxonomy, its rules, and specs. Nothing here imports torch."""
