"""The race: whole attacks that take turns on the images which are still open."""
