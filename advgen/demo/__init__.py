"""The demo: synthetic street scenes, a small segmenter, and an attack on it."""
