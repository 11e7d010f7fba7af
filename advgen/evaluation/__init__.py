"""Running generated attacks on a model, and checking what they return."""
