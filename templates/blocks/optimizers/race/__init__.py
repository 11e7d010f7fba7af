"""The race: many short searches that share one budget."""
