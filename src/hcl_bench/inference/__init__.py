"""Prediction and export with a stored run."""

from hcl_bench.inference.trained_model import TrainedModel, load_run

__all__ = ["TrainedModel", "load_run"]
