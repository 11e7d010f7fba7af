"""Readers that recover usable scores and gradients from a model that hides them."""
