"""Time, memory and rounding error of `gdv`."""

import numpy as np
import torch
from measurement import format_time_and_memory, time_interleaved, to_table
from scipy.spatial.distance import pdist, squareform

from hcl_bench import gdv


def benchmark_gdv(options, directory):
    """Time `gdv` on the CPU."""
    rng, labels = np.random.default_rng(0), np.arange(2000) % 10
    doubles = rng.standard_normal((2000, 4096)) + rng.standard_normal((10, 4096))[labels]
    floats = doubles.astype(np.float32)
    workloads = {"gdv": lambda: gdv(floats, labels), "pdist": lambda: pdist(doubles)}
    seconds = time_interleaved(workloads, round_count=3)
    error = abs(gdv(floats, labels) - _compute_gdv_with_scipy(doubles, labels))
    wide_features = torch.rand(10_000, 65_536)
    return to_table(
        {
            "2,000 × 4,096": f"{seconds['gdv']:.2f} s",
            "against SciPy's pdist alone": f"{seconds['pdist'] / seconds['gdv']:.1f}×",
            "error against float64": f"{error:.0e}",
            "10,000 × 65,536": format_time_and_memory(
                lambda: gdv(wide_features, np.arange(10_000) % 10), wide_features.device
            ),
        }
    )


def _compute_gdv_with_scipy(features, labels):
    distances = squareform(pdist((features - features.mean(0)) / (2 * features.std(0))))
    class_masks = [labels == label for label in np.unique(labels)]
    means = np.array([[distances[a][:, b].mean() for b in class_masks] for a in class_masks])
    class_sizes = np.array([mask.sum() for mask in class_masks])
    intra_class = np.mean(means.diagonal() * class_sizes / (class_sizes - 1))
    inter_class = means[np.triu_indices(len(class_masks), 1)].mean()
    return (intra_class - inter_class) / features.shape[1] ** 0.5
