"""Hyperparameter search and model selection. Both read validation scores only."""
