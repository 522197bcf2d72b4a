"""Training methods, one per module. Each module's docstring gives its loss."""
