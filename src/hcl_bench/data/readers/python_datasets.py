"""Reading data passed from Python: arrays or a map-style torch `Dataset`."""

import random
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence, Sized
from copy import copy
from dataclasses import dataclass, replace
from itertools import accumulate, count
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.utils.data import ConcatDataset, Subset

from hcl_bench.code_hashing import hash_code
from hcl_bench.console import create_progress_bar
from hcl_bench.data.lazy_samples import LazySamples, Rows, use_seed
from hcl_bench.data.readers import batch_readers
from hcl_bench.data.readers.batch_readers import Collate, DatasetReader, SplitReader, create_reader
from hcl_bench.data.readers.labels import encode_labels, normalize_labels
from hcl_bench.data.samples import SPLITS, TEST, TRAIN, VALIDATION, Source, hash_contents
from hcl_bench.errors import UserError, format_list
from hcl_bench.inputs import (
    SAMPLE_STRUCTURE,
    Inputs,
    bind_inputs,
    conform_inputs,
    get_tensors,
    list_metadata_keys,
)

PROBE_COUNT = 8  # samples that are read twice to detect random transforms


@dataclass(frozen=True)
class ConcatReader:
    """A batch reader over the concatenation of `splits`. A batch must lie within one split."""

    splits: list[SplitReader]
    example: Inputs  # in the form that the model accepts

    def __call__(self, rows: Rows) -> Inputs:
        split, split_rows = self._locate_rows(rows)
        return conform_inputs(split.read(split_rows)[0], self.example)

    def read_with_order(self, rows: Rows) -> tuple[Inputs, np.ndarray]:
        split, split_rows = self._locate_rows(rows)
        inputs, order = split.read_with_order(split_rows)
        return conform_inputs(inputs, self.example), order

    def _locate_rows(self, rows: Rows) -> tuple[SplitReader, np.ndarray]:
        starts = [0, *accumulate(map(len, self.splits))]
        index = bisect_right(starts, rows[0]) - 1
        return self.splits[index], np.subtract(rows, starts[index])


def read_python_datasets(
    splits: Mapping[str, Any],
    build_model: Callable[[int], nn.Module],
    collate: Collate | None = None,
    groups: Any = None,
) -> Source:
    """Read every sample's label and digest, so that runs are reused only for identical data.

    `build_model` takes the class count. Its model decides how the inputs are passed.
    """
    train_inputs = splits[TRAIN][0] if isinstance(splits[TRAIN], tuple) else None
    columns = batch_readers.get_column_names(train_inputs)
    readers = {
        split: create_reader(split, data, collate, columns)
        for split, data in splits.items()
        if data is not None
    }
    group_ids = None if groups is None else _encode_groups(groups, readers)
    for split in set(readers) - {TRAIN}:
        if _is_random(readers[split]):
            raise UserError(f"{split} has random transforms, and held-out samples must have none")
    train, unaugmented = readers[TRAIN], dict(readers)
    if len(readers) < len(SPLITS) and _is_random(train):
        unaugmented[TRAIN] = _remove_augmentation(readers)

    split_digests, split_labels = zip(*map(_scan_samples, unaugmented.values()), strict=True)
    digests = np.concatenate(split_digests)
    source_digests = digests.copy()
    if unaugmented[TRAIN] is not train:
        source_digests[: len(train)] = _scan_samples(train)[0]
    # A batch of one sample is never padded, so the digests must also cover collate's code.
    source_digests ^= int(hash_code(collate)[:15], 16) if collate else 0
    split_labels = tuple(map(normalize_labels, split_labels, readers))
    if len(np.unique(split_labels[0])) == len(train) > 2:
        raise UserError(
            f"every label of train is distinct, such as {split_labels[0][0]}: {SAMPLE_STRUCTURE}"
        )
    class_names, labels = _match_classes(list(readers.values()), np.concatenate(split_labels))

    with use_seed(0):
        example, metadata_keys = train.read([0])[0], []
        if isinstance(train, DatasetReader):
            metadata_keys = list_metadata_keys(train.collate([train.dataset[0]]))
        if metadata_keys or not isinstance(example, Tensor) or example.dtype == torch.float64:
            example = bind_inputs(build_model(len(class_names)), example, metadata_keys)
        for reader in readers.values():  # rejects a split with other fields before any training
            conform_inputs(reader.read([0])[0], example)
    read = ConcatReader(list(readers.values()), example)
    reorders = any(reader.reorders_samples() for reader in readers.values())
    samples = LazySamples(
        read,
        np.arange(len(labels)),
        digests,
        are_vectors=all(x.dim() <= 2 and x.is_floating_point() for x in get_tensors(example)),
        read_unaugmented=ConcatReader(list(unaugmented.values()), example),
        read_with_order=read.read_with_order if reorders else None,
        runs_user_code=any(isinstance(reader, DatasetReader) for reader in readers.values()),
    )
    split_ids = np.repeat(list(map(SPLITS.index, readers)), list(map(len, readers.values())))
    notes = (f"not passed to the model: {format_list(metadata_keys)}",) * bool(metadata_keys)
    source = Source(class_names, samples, labels, split_ids, len(labels), notes=notes)
    return replace(source, file_digests=source_digests, groups=group_ids, columns=columns)


def encode_python_labels(labels: np.ndarray) -> tuple[list[str], np.ndarray]:
    """Return the class names and each sample's class index, with classes sorted by label."""
    return encode_labels(normalize_labels(labels))


def _match_classes(readers: list[SplitReader], labels: np.ndarray) -> tuple[list[str], np.ndarray]:
    """Encode the `labels` of all splits, matching them by name where datasets have `classes`."""
    if labels.dtype.kind != "i":
        return encode_labels(labels)
    # An `ArrayReader` stands for itself, as a dataset without classes.
    datasets = ConcatDataset[Any](getattr(reader, "dataset", reader) for reader in readers)
    parts = [
        (_get_class_names(dataset, dataset_rows, labels[rows]), rows)
        for dataset, dataset_rows, rows in _iterate_parts(datasets, np.arange(len(labels)))
    ]
    if not all(names for names, _ in parts):  # then all parts must use one numbering
        train_names, name_lists = parts[0][0], sorted({names for names, _ in parts if names})
        are_names_complete = all(labels.max() < len(names) for names in name_lists)
        if len(name_lists) > 1 or not (train_names or are_names_complete):
            raise UserError(
                f"a Dataset has classes={format_list(name_lists[0], 5)}, which not all labels "
                "follow, and another has no classes to match by name: set classes on each Dataset"
            )
        return encode_labels(
            labels, list(train_names) if train_names and are_names_complete else None
        )
    index_by_key = defaultdict[tuple[str, int], int](count().__next__)
    for names, rows in parts:
        occurrences = defaultdict[str, Iterator[int]](count)  # ImageNet has two cranes
        indices = np.array([index_by_key[name, next(occurrences[name])] for name in names])
        labeled_rows = rows[labels[rows] >= 0]
        labels[labeled_rows] = indices[labels[labeled_rows]]
    return encode_labels(labels, [name for name, _ in index_by_key])


def _iterate_parts(dataset: Any, rows: np.ndarray) -> Iterator[tuple[Any, np.ndarray, np.ndarray]]:
    """Yield each underlying dataset, its rows that `rows` refer to, and their indices in `rows`."""
    if isinstance(dataset, Subset) and not hasattr(dataset, "classes"):
        parent_rows = np.asarray(dataset.indices)[rows] % len(dataset.dataset)  # type: ignore[arg-type]
        yield from _iterate_parts(dataset.dataset, parent_rows)
    elif isinstance(dataset, ConcatDataset) and not hasattr(dataset, "classes"):
        starts = [0, *dataset.cumulative_sizes]
        for child, start, end in zip(dataset.datasets, starts, starts[1:], strict=False):
            indices = np.flatnonzero((start <= rows) & (rows < end))
            for part, part_rows, inner in _iterate_parts(child, rows[indices] - start):
                yield part, part_rows, indices[inner]
    elif len(rows):
        yield dataset, rows, np.arange(len(rows))


def _get_class_names(dataset: Any, rows: np.ndarray, labels: np.ndarray) -> tuple[str, ...]:
    """Return `dataset.classes`, unless a transform has renumbered the `labels` at `rows`."""
    classes, targets = getattr(dataset, "classes", None), getattr(dataset, "targets", None)
    names = tuple(map(str, classes)) if isinstance(classes, Iterable) else ()
    is_transformed = names and getattr(dataset, "target_transform", None) and targets is not None
    is_renumbered = is_transformed and not np.array_equal(np.asarray(targets)[rows], labels)
    return () if is_renumbered or labels.max() >= len(names) else names


def _encode_groups(groups: Any, readers: Mapping[str, SplitReader]) -> np.ndarray:
    """Number the subject ids of all splits in order of first appearance."""
    groups = groups if isinstance(groups, Mapping) else {TRAIN: groups}
    if set(groups) != set(readers):
        raise UserError(
            f"groups covers {format_list(groups)}, but must be a dict with the keys "
            f"{format_list(readers)}: use None for a split of independent samples"
        )
    numbers, group_ids = dict[Any, int](), list[int]()
    for split, reader in readers.items():
        ids = [object() for _ in range(len(reader))] if groups[split] is None else groups[split]
        if isinstance(ids, str) or not isinstance(ids, Sized) or len(ids) != len(reader):
            raise UserError(f"groups must have one id for each of {split}'s {len(reader)} samples")
        for item in ids.tolist() if hasattr(ids, "tolist") else ids:  # type: ignore[union-attr]
            subject = item.tolist() if isinstance(item, Tensor) else item  # hashed by identity
            if not isinstance(subject, Hashable) or pd.isna(subject) or subject == "":
                raise UserError(f"groups has a missing or unhashable id in {split}: {subject!r}")
            group_ids.append(numbers.setdefault(subject, len(numbers)))
    return np.array(group_ids, np.int64)


def _scan_samples(reader: SplitReader) -> tuple[np.ndarray, np.ndarray]:
    digests, labels = np.empty(len(reader), np.int64), []
    with use_seed(0):
        for row in create_progress_bar(range(len(reader)), desc="reading", unit="sample", delay=2):
            inputs, label = reader.read([row])
            digests[row] = _hash_inputs(inputs)
            labels.append(label.reshape(-1))
            if len(labels[-1]) != 1:
                raise UserError(f"expected one label per sample, but sample {row} has {label}")
    return digests, np.concatenate(labels)


def _hash_inputs(inputs: Inputs) -> int:
    content = b""
    for tensor in get_tensors(inputs):
        content += f"{tensor.shape}{tensor.dtype}".encode()
        content += tensor.flatten().contiguous().view(torch.uint8).numpy().tobytes()
    return hash_contents([content])[0]


def _is_random(reader: SplitReader) -> bool:
    """Return whether `reader` uses a global generator or returns different inputs on a reread."""

    def probe_rows(rows: Sequence[int]) -> tuple[list[int], tuple[float, ...]]:
        with use_seed(0):
            digests = [_hash_inputs(reader.read([row])[0]) for row in rows]
            return digests, (random.random(), np.random.random(), torch.rand(()).item())

    rows = np.linspace(0, len(reader) - 1, PROBE_COUNT, dtype=int).tolist()
    first_probe = probe_rows(rows)
    return first_probe[1] != probe_rows([])[1] or first_probe != probe_rows(rows)


def _remove_augmentation(readers: Mapping[str, SplitReader]) -> SplitReader:
    """Return the training set with a held-out set's torchvision-style `transform`."""
    train, held_out = readers[TRAIN], readers.get(TEST) or readers.get(VALIDATION)
    if isinstance(train, DatasetReader) and isinstance(held_out, DatasetReader):
        base_dataset, _, _ = next(_iterate_parts(held_out.dataset, np.arange(len(held_out))))
        if hasattr(base_dataset, "transform"):
            dataset = _replace_transform(train.dataset, base_dataset.transform)
            if not _is_random(unaugmented := DatasetReader(dataset, train.collate)):
                return unaugmented
    raise UserError(
        "train has random transforms, so samples that are held out of it would be augmented: pass "
        "validation= and test= without them"
    )


def _replace_transform(dataset: Any, transform: Any) -> Any:
    if isinstance(dataset, Subset):
        return Subset(_replace_transform(dataset.dataset, transform), dataset.indices)
    if isinstance(dataset, ConcatDataset):
        return ConcatDataset(_replace_transform(part, transform) for part in dataset.datasets)
    clone = copy(dataset)
    if hasattr(clone, "transform"):
        clone.transform = transform
    return clone
