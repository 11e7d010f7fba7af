"""Reading networks: from hubs, from checkpoints and from files that hold a whole program."""
