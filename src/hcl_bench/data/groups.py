"""Finding the groups of samples that must stay in one split: subjects and duplicates."""

import numpy as np

from hcl_bench.data.lazy_samples import LazySamples
from hcl_bench.data.samples import TEST, Source
from hcl_bench.inputs import get_tensors

MAX_DUPLICATE_FRACTION = 0.05  # a more frequent vector is a mode of the data, such as all zeros
MAX_ENTROPY_ROWS = 2000
MIN_COMBINATIONS_PER_VECTOR = 10  # with fewer, distinct samples often have equal vectors


def find_groups(source: Source, digests: np.ndarray, are_vectors: bool) -> np.ndarray:
    """Return each sample's group id. Samples of one subject and duplicates have equal ids."""
    duplicates = _find_duplicate_vectors(source, digests) if are_vectors else digests
    if source.groups is None:
        return duplicates
    from scipy.sparse import coo_array, csgraph

    # An edge joins each sample to the first of its subject, and to the first of its duplicates.
    targets = np.concatenate([find_first_indices(source.groups), find_first_indices(duplicates)])
    edges = np.ones(len(targets)), (np.tile(np.arange(len(digests)), 2), targets)
    graph = coo_array(edges, shape=(len(digests),) * 2)
    group_count, groups = csgraph.connected_components(graph, directed=False)
    # An input that many subjects have, such as a blank image, would chain them into one group.
    is_chained = 2 * group_count < min(len(np.unique(ids)) for ids in (source.groups, duplicates))
    return source.groups if is_chained else groups.astype(np.int64)


def find_first_indices(groups: np.ndarray) -> np.ndarray:
    """Return, for each sample, the index of the first sample of its group."""
    _, first_indices, inverse = np.unique(groups, return_index=True, return_inverse=True)
    return first_indices[inverse]


def find_rarest_labels(labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return, for each sample, the rarest label in its group.

    Stratifying subjects by this label puts a rare class into every split.
    """
    _, inverse, class_sizes = np.unique(labels, return_inverse=True, return_counts=True)
    order = np.lexsort((labels, class_sizes[inverse]))
    rarest_labels = np.empty_like(labels)
    rarest_labels[order] = labels[order][find_first_indices(groups[order])]
    return rarest_labels


def _find_duplicate_vectors(source: Source, digests: np.ndarray) -> np.ndarray:
    """Return ids that are equal for equal vectors, unless the features make equality likely."""
    indices, first_indices = np.arange(len(digests)), find_first_indices(digests)
    is_mode = np.bincount(first_indices)[first_indices] > MAX_DUPLICATE_FRACTION * len(digests)
    duplicates = np.where(is_mode, indices, first_indices)
    rows = np.flatnonzero((source.splits == 0) & ~is_mode)
    if np.array_equal(duplicates, indices) or not len(rows):
        return indices
    rows = np.random.default_rng(0).permutation(rows)[:MAX_ENTROPY_ROWS]
    if isinstance(source.inputs, LazySamples):
        tensors = get_tensors(source.inputs.select_split(TEST, rows).batch(range(len(rows))))
        vectors = np.column_stack([tensor.double().numpy() for tensor in tensors])
    else:
        vectors = np.asarray(source.inputs.take(rows, axis=0))
    entropy = 0.0  # the logarithm of the effective number of feature combinations
    for column in vectors.T:
        values = column.astype(str) if column.dtype == object else column
        frequencies = np.unique(values, return_counts=True)[1] / len(rows)
        entropy -= frequencies @ np.log(frequencies)
    min_combinations = max(len(digests), MIN_COMBINATIONS_PER_VECTOR * len(np.unique(digests)))
    return duplicates if entropy > np.log(min_combinations) else indices
