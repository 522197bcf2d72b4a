"""Stored configuration and results of a run's evaluation."""

import base64
import zlib
from dataclasses import astuple, dataclass, field
from functools import lru_cache

import numpy as np

from hcl_bench.files import compute_digest


@dataclass(frozen=True)
class EvaluationConfig:
    """Evaluation settings. A change re-evaluates a run without retraining it."""

    data: str  # the fingerprint of all splits and their labels
    layers: tuple[str, ...]
    gdv_samples: int
    probe_samples: int
    seed: int  # of the subsets
    pools: bool = False  # whether sequences and very wide maps are pooled first

    @property
    def key(self) -> str:
        # Omit pools=False, so that keys match those of format 1.
        return compute_digest(astuple(self)[: None if self.pools else -1])


@dataclass(frozen=True)
class LayerMetrics:
    """Class separability metrics of one layer."""

    layer: str
    gdv: float
    coarse_gdv: dict[str, float]  # by level
    dead_share: float
    probe_acc: float | None = None


@dataclass(frozen=True)
class ExitPoint:
    """One point of the early-exit curve of accuracy against multiply-adds."""

    tolerance: float
    threshold: float
    test_acc: float
    multiply_adds: float
    # Measured per sample, with early exit and for the backbone alone. Timings are not repeatable.
    latency_ms: float | None = field(default=None, compare=False)
    backbone_latency_ms: float | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Measurement:
    """All evaluation results of a reported run. Accuracies are in percent, by output name."""

    test_acc: dict[str, float]
    train_acc: dict[str, float]
    multiply_adds: int
    layers: list[LayerMetrics]
    early_exit: list[ExitPoint]
    predictions: dict[str, str] = field(default_factory=dict)  # packed; none in format 1
    head_parameters: int | None = None


def pack_classes(classes: np.ndarray) -> str:
    """Encode class indices as compressed base64: under one byte per sample for ten classes."""
    planes = classes.astype("<u4").view(np.uint8).reshape(-1, 4).T  # groups the zero bytes
    return base64.b64encode(zlib.compress(planes.tobytes())).decode()


def unpack_classes(packed: str) -> np.ndarray:
    return _decode_classes(packed).astype(np.int64)  # a copy, which the caller may modify


@lru_cache(maxsize=32)  # a verdict reads the labels for each run, and each run's predictions twice
def _decode_classes(packed: str) -> np.ndarray:
    planes = np.frombuffer(zlib.decompress(base64.b64decode(packed)), np.uint8).reshape(4, -1)
    return planes.T.copy().view("<u4").ravel()
