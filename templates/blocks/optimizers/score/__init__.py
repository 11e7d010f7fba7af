"""Optimisers that need only the model's scores."""
