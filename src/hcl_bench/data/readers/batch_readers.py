"""Reading batches from data that is passed from Python: arrays or a map-style `Dataset`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from hcl_bench.data.lazy_samples import Rows, use_seed
from hcl_bench.errors import UserError, format_list, summarize_error
from hcl_bench.inputs import (
    Inputs,
    collate_samples,
    get_tensors,
    map_inputs,
    split_batch,
    to_float32,
    to_inputs,
    to_label_array,
)

Collate = Callable[[list[Any]], Any]
LabeledBatch = tuple[Inputs, np.ndarray]
ORDER_CHUNK_SIZE = 32


@dataclass(frozen=True)
class ArrayReader:
    """A split given as `(x, y)`, where x may be a tuple or dict of arrays."""

    inputs: Inputs
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    def read(self, rows: Rows) -> LabeledBatch:
        indices = torch.from_numpy(np.array(rows, np.int64))
        inputs = map_inputs(lambda tensor: tensor.index_select(0, indices), self.inputs)
        return inputs, self.labels[indices.numpy()]

    def read_with_order(self, rows: Rows) -> tuple[Inputs, np.ndarray]:
        return self.read(rows)[0], np.arange(len(rows))

    def reorders_samples(self) -> bool:
        return False


@dataclass(frozen=True)
class DatasetReader:
    """A split given as a map-style `Dataset`. `split` takes inputs and labels from a batch."""

    dataset: Any
    collate: Collate = collate_samples
    split: Callable[[Any], LabeledBatch] = split_batch

    def __len__(self) -> int:
        return len(self.dataset)

    def read(self, rows: Rows) -> LabeledBatch:
        return self._collate([self.dataset[int(row)] for row in rows])

    def read_with_order(self, rows: Rows) -> tuple[Inputs, np.ndarray]:
        """Return the batch of `rows`, and for each of its samples that sample's index in `rows`."""
        samples = [self.dataset[int(row)] for row in rows]
        singles = [self._collate([sample]) for sample in samples]
        batch = self._collate(samples)
        return batch[0], _match_samples(batch, singles)

    def reorders_samples(self) -> bool:
        """Return whether `collate` changes the order of a batch, as sorting by length does."""
        if self.collate is collate_samples:
            return False
        rows = np.random.default_rng(0).permutation(len(self))
        with use_seed(0):
            return any(
                (np.diff(self.read_with_order(chunk)[1]) < 0).any()
                for chunk in np.array_split(rows, max(1, len(rows) // ORDER_CHUNK_SIZE))
            )

    def _collate(self, samples: list[Any]) -> LabeledBatch:
        try:
            return self.split(self.collate(samples))
        except RuntimeError as error:
            if "equal size" not in str(error):
                raise
            raise UserError("samples differ in shape: pass a collate_fn that pads them") from error


SplitReader = ArrayReader | DatasetReader


def create_reader(
    split: str, data: Any, collate: Collate | None = None, columns: Sequence[str] = ()
) -> SplitReader:
    """Return a reader of `data`, or of its `columns`. `split` names it in error messages."""
    if isinstance(data, tuple) and len(data) == 2:
        fields, labels = select_columns(data[0], columns), to_label_array(data[1])
        is_sample_list = isinstance(fields, list) and len(fields) == len(labels)
        inputs = to_inputs((fields,))[0] if is_sample_list else to_inputs(fields)  # type: ignore[index]
        if isinstance(inputs, dict) and (keys := [key for key in fields if key not in inputs]):
            raise UserError(f"{split} has inputs that are not numeric: {format_list(keys)}")
        inputs = map_inputs(lambda x: to_float32(x).detach().cpu(), inputs)
        tensors = get_tensors(inputs)
        if set(map(len, tensors)) != {len(labels)} or not len(labels):
            raise UserError(f"{split} has {len(tensors[0])} inputs and {len(labels)} labels")
        if not all(tensor.isfinite().all() for tensor in tensors):
            raise UserError(f"{split} has NaN or infinite inputs")
        return ArrayReader(inputs, labels)
    if isinstance(data, IterableDataset) or not hasattr(data, "__getitem__") or not len(data):
        raise UserError(
            f"{split} must be (x, y) or a map-style Dataset with samples: for a DataLoader, pass "
            "its .dataset"
        )
    reader = DatasetReader(data, collate or collate_samples)
    try:
        with use_seed(0):
            reader.read([0])
    except TypeError as error:
        raise UserError(f"{split} must return tensors: {summarize_error(error)}") from error
    return reader


def get_column_names(table: Any) -> tuple[str, ...]:
    """Return the column names of a DataFrame, or () for any other value."""
    return tuple(map(str, getattr(table, "columns", ())))


def select_columns(table: Any, columns: Sequence[str]) -> Any:
    """Return a DataFrame's `columns`, in that order. Any other `table` is returned unchanged."""
    names = get_column_names(table)
    if not names or not columns or names == tuple(columns):
        return table
    if missing := [name for name in columns if name not in names]:
        raise UserError(f"the DataFrame lacks the training columns {format_list(missing)}")
    return table.iloc[:, [names.index(name) for name in columns]]


def _match_samples(batch: LabeledBatch, singles: list[LabeledBatch]) -> np.ndarray:
    """Return the index in `singles` of each sample of `batch`, by its label and its inputs."""
    labels, count = batch[1].reshape(-1), len(singles)
    expected_labels = np.concatenate([label.reshape(-1) for _, label in singles])
    if sorted(labels.tolist()) != sorted(expected_labels.tolist()):
        raise UserError(
            f"collate_fn must return each sample once with its label, but {count} samples gave "
            f"the labels {format_list(labels, 10)}"
        )
    fields = zip(get_tensors(batch[0]), *(get_tensors(x) for x, _ in singles), strict=True)
    per_sample = [(joint, parts) for joint, *parts in fields if joint.shape[:1] == (count,)]
    if (labels == expected_labels).all() and all(
        _find_rows(joint[index : index + 1], part).all()
        for joint, parts in per_sample
        for index, part in enumerate(parts)
    ):
        return np.arange(count)
    from scipy.optimize import linear_sum_assignment  # slow to load

    # Equal labels outweigh equal inputs, and these outweigh the original order.
    scores = np.eye(count) / (count + 1)  # (batch rows, singles)
    for joint, parts in per_sample:
        scores += np.stack([_find_rows(joint, part) for part in parts], axis=1)
    scores += (labels[:, None] == expected_labels) * count * (len(per_sample) + 1)
    return linear_sum_assignment(scores, maximize=True)[1]


def _find_rows(batch: Tensor, single: Tensor) -> np.ndarray:
    """Return which rows of `batch` equal the only row of `single`, apart from padding."""
    sizes = list(map(min, batch.shape[1:], single.shape[1:]))
    leading = (slice(None), *(slice(size) for size in sizes))
    trailing = (slice(None), *(slice(-size, None) for size in sizes))
    is_match = np.zeros(len(batch), bool)
    for region in (leading, trailing) if len(single) == 1 and all(sizes) else ():
        is_match |= (batch[region] == single[region]).reshape(len(batch), -1).all(dim=1).numpy()
    return is_match
