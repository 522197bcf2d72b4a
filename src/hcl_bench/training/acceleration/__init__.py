"""Optional fast paths for the training step."""
