"""Optimisers that search for the smallest perturbation by themselves."""
