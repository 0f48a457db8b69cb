"""Makes a target of anybody's partitioner, by seeing what it tags."""
