"""Finding the attacks that fit a threat model: `advgen query`."""
