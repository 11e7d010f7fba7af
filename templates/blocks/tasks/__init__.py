"""One module for each task: its targets, its criterion, and whatever else only it needs."""
