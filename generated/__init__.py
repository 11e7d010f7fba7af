"""Generated attacks that show the range. `make generated` rewrites them."""
