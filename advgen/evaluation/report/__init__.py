"""A run for people to read: as a page, as a table, and beside another run."""
