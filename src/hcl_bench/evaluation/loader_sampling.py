"""Drawing the labeled samples that `analyze` evaluates from a loader of any length."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

import numpy as np
from torch.utils.data import default_collate

from hcl_bench.data.readers.python_datasets import encode_python_labels
from hcl_bench.data.samples import UNLABELED
from hcl_bench.errors import UserError
from hcl_bench.evaluation.layer_analysis import LoaderSample
from hcl_bench.inputs import Inputs, get_tensors, list_metadata_keys, map_inputs, split_batch


class _Reservoir:
    """A uniform random sample of at most `size` items of a stream."""

    def __init__(self, size: int, seed: int) -> None:
        self.items: list[tuple[Inputs, Any]] = []
        self._size, self._count, self._generator = size, 0, np.random.default_rng(seed)

    def add_item(self, get_item: Callable[[], tuple[Inputs, Any]]) -> None:
        count, self._count = self._count, self._count + 1
        index = count if count < self._size else int(self._generator.integers(count + 1))
        if index < self._size:
            self.items[index : index + 1] = [get_item()]


def draw_samples(loader: Iterable[Any], max_samples: int, seed: int) -> LoaderSample:
    """Draw by reservoir sampling, so that `loader` can have any length and be sorted by class.

    Unlabeled samples are left out, as in a study.
    """
    # Whether a negative or empty label is a class is only known once all labels have been read.
    all_samples, unmarked_samples = (_Reservoir(max_samples, seed) for _ in range(2))
    distinct_labels, batch_size, metadata_keys = set[Any](), 2, list[str]()
    for batch in loader:
        (inputs, labels), metadata_keys = split_batch(batch), list_metadata_keys(batch)
        if not labels.ndim or labels.size != len(get_tensors(inputs)[0]):
            raise UserError(f"loader must yield one label per sample, got shape {labels.shape}")
        batch_size = max(batch_size, labels.size)
        for row, label in enumerate(labels.reshape(-1).tolist()):
            distinct_labels.add(label)
            get_sample = cache(partial(_copy_sample, inputs, row, label))
            all_samples.add_item(get_sample)
            if not (label < 0 if isinstance(label, int | float) else label == ""):
                unmarked_samples.add_item(get_sample)
    _, class_indices = encode_python_labels(np.array(list(distinct_labels)))
    reservoir = (unmarked_samples if UNLABELED in class_indices else all_samples).items
    del all_samples, unmarked_samples  # so that batching frees each sample

    by_shape, batches, batch_labels = defaultdict(list), [], []
    while reservoir:  # padded batches differ in length, and only equal shapes can be stacked
        by_shape[tuple(x.shape for x in get_tensors(reservoir[-1][0]))].append(reservoir.pop())
    for samples in by_shape.values():
        while samples:
            chunk = [samples.pop() for _ in range(min(batch_size, len(samples)))]
            batches.append(map_inputs(lambda x: x, default_collate([x for x, _ in chunk])))
            batch_labels += [label for _, label in chunk]
    _, classes, counts = np.unique(batch_labels, return_inverse=True, return_counts=True)
    if (class_count := (counts >= 3).sum()) < 2:
        raise UserError(f"loader must yield two classes with 3 or more samples, got {class_count}")
    return LoaderSample(batches, classes, metadata_keys)


def _copy_sample(inputs: Inputs, row: int, label: Any) -> tuple[Inputs, Any]:
    return map_inputs(lambda tensor: tensor[row].to("cpu", copy=True), inputs), label
