"""The Generalized Discrimination Value (Schilling et al., 2021)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hcl_bench.errors import UserError, format_list

COLUMN_CHUNK_SIZE = 1024
PAIR_CHUNK_SIZE = 2**24
MAX_FLOAT64_MULTIPLY_ADDS = 2**28  # larger inputs try float32 first


def gdv(features: Any, labels: Any) -> float:
    """Return the GDV of `features`: 0 means no class separation, and lower is better.

    `features` is an array or tensor with one sample along its first axis. `labels` holds one
    label of any type for each sample; there must be two classes, each with two samples or more.
    """
    if not isinstance(features, Tensor):
        features = torch.from_numpy(np.require(features, requirements=["C", "W"]))
    labels = np.asarray(labels.cpu() if isinstance(labels, Tensor) else labels).reshape(-1)
    if features.dim() == 0 or len(features) != len(labels) or not features.numel():
        raise UserError(f"features of shape {tuple(features.shape)} for {len(labels)} labels")
    names, classes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    if len(names) < 2:
        raise UserError(f"GDV needs two classes or more, got {len(names)}")
    if counts.min() < 2:
        raise UserError(
            f"GDV needs two samples per class, got one of class {format_list(names[counts < 2])}"
        )
    return compute_class_distances(
        features.detach(), torch.from_numpy(classes), len(names)
    ).compute_gdv()


@dataclass(frozen=True)
class ClassDistances:
    sums: Tensor  # (C, C): distances summed over ordered pairs of samples, divided by √D
    counts: Tensor  # (C,)
    constant_fraction: float  # of the dimensions: dead units pull the GDV toward 0

    def merge_classes(self, parents: Sequence[int]) -> "ClassDistances":
        one_hot = torch.nn.functional.one_hot(torch.tensor(parents)).double()  # (C, groups)
        return ClassDistances(
            one_hot.T @ self.sums @ one_hot, self.counts @ one_hot, self.constant_fraction
        )

    def compute_gdv(self) -> float:
        """Return the GDV over classes with 2 or more samples, or NaN if fewer than 2 qualify."""
        has_pairs = self.counts >= 2
        counts, classes = self.counts[has_pairs], int(has_pairs.sum())
        means = self.sums[has_pairs][:, has_pairs] / (counts.outer(counts) - counts.diag())
        intra = means.trace() / classes
        inter = (means.sum() - means.trace()) / (classes * (classes - 1))
        return float(intra - inter) if classes >= 2 else math.nan


def compute_class_distances(features: Tensor, labels: Tensor, num_classes: int) -> ClassDistances:
    features = features.reshape(len(features), -1)
    one_hot = torch.nn.functional.one_hot(labels, num_classes).to(features.device, torch.float64)
    with torch.autocast(features.device.type, enabled=False):
        scalings = [
            _compute_scaling(columns) for columns in features.split(COLUMN_CHUNK_SIZE, dim=1)
        ]
        sums = None
        if len(features) * features.numel() > MAX_FLOAT64_MULTIPLY_ADDS:
            sums = _sum_distances(features, scalings, one_hot, torch.float32)
        if sums is None:
            sums = _sum_distances(features, scalings, one_hot, torch.float64)
    assert sums is not None
    constant_count = sum(int((scale == 0).sum()) for _, scale in scalings)
    dimensions = features.shape[1]
    return ClassDistances(
        sums.cpu() / math.sqrt(dimensions), one_hot.sum(dim=0).cpu(), constant_count / dimensions
    )


def _compute_scaling(columns: Tensor) -> tuple[Tensor, Tensor]:
    """Return each column's mean and scale: 1 / 2σ, or 0 for a constant column."""
    # Subtracting the first sample makes a constant column exactly zero.
    shifted = columns.to(torch.float64, copy=True).sub_(columns[0].double())
    offset = shifted.mean(dim=0)
    deviation = shifted.sub_(offset).square_().mean(dim=0).sqrt()
    if not deviation.isfinite().all():
        raise UserError("GDV needs finite features, got NaN or infinity")
    return columns[0] + offset, torch.where(deviation > 0, 0.5 / deviation, 0)


def _sum_distances(
    features: Tensor, scalings: list[tuple[Tensor, Tensor]], one_hot: Tensor, dtype: torch.dtype
) -> Tensor | None:
    """Sum distances by class pair from inner products, one band of the upper triangle at a time.

    Bands bound the memory. In float32, inner products cannot resolve the distance of near-identical
    samples: return None if these are frequent, as in a collapsed class.
    """
    sample_count = len(features)
    band_size = max(1, min(max(512, sample_count // 8), PAIR_CHUNK_SIZE // sample_count))
    # Integer and float64 features are scaled in float64, where they are exact, and then cast.
    scaling_dtype = (
        dtype if features.is_floating_point() and features.element_size() <= 4 else torch.float64
    )
    if max(float(scale.max()) for _, scale in scalings) > torch.finfo(scaling_dtype).max:
        scaling_dtype = torch.float64
    norms = features.new_zeros(sample_count, dtype=dtype)
    sums = one_hot.new_zeros(one_hot.shape[1], one_hot.shape[1])
    weights = 1 / one_hot.sum(dim=0).clamp(min=1)  # all classes have equal weight
    unresolved = 0.0

    for start in range(0, sample_count, band_size):
        rows = min(band_size, sample_count - start)
        squared = features.new_zeros(rows, sample_count - start, dtype=dtype)
        chunks = features[start:].split(COLUMN_CHUNK_SIZE, dim=1)
        for columns, (mean, scale) in zip(chunks, scalings, strict=True):
            scaled = (
                (columns.to(scaling_dtype) - mean.to(scaling_dtype))
                .mul_(scale.to(scaling_dtype))
                .to(dtype)
            )
            squared.addmm_(scaled[:rows], scaled.T, alpha=-2)
            if start == 0:
                norms += scaled.square_().sum(dim=1)
        squared.add_(norms[start : start + rows, None]).add_(norms[start:])

        row_classes, column_classes = one_hot[start : start + rows], one_hot[start:]
        if dtype == torch.float32:
            close_counts = (squared < 0.01 * norms[start:]).fill_diagonal_(False).sum(dim=1)
            unresolved += (
                float(close_counts.double() @ (row_classes @ weights**2)) / one_hot.shape[1]
            )
            if unresolved > 0.002:
                return None
        distances = squared.fill_diagonal_(0).clamp_(min=0).sqrt_().double()
        distances[:, :rows] /= 2  # the band's diagonal block contains each pair twice
        sums += row_classes.T @ (distances @ column_classes)
    return sums + sums.T
