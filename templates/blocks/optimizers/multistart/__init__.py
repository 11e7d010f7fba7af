"""Multistart descent: many short runs on a classifier, which share one budget."""
