"""The model and the constraints, read and checked with code that no attack shares."""
