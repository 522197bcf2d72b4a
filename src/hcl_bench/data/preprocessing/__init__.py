"""Converting raw inputs to model inputs."""
