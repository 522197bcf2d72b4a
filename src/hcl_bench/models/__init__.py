"""Built-in models, and construction of any model from its settings."""
