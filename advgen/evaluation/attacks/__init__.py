"""Building the attacks of a run, and running them on one shard of images."""
