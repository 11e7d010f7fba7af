"""The offline page on which to pick a threat model: `advgen explore`."""
