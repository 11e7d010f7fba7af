"""Estimators: they add a gradient to an outcome, or reshape the gradient of another."""
