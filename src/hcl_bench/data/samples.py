"""Containers for labeled samples: `Source` before splitting and `Samples` after it."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any, Self

import numpy as np

TRAIN, VALIDATION, TEST = SPLITS = ("train", "validation", "test")
UNLABELED = -1


@dataclass(frozen=True)
class Samples:
    """The samples of one split."""

    inputs: Any  # images (N, H, W, C), vectors (N, D), N texts as objects, or `LazySamples`
    labels: np.ndarray  # (N,) int64
    digests: np.ndarray  # (N, 2): of each input after resizing, and of its original file or array
    groups: np.ndarray  # (N,) int64: samples with equal values are always in the same split

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, indices: np.ndarray) -> Self:
        return type(self)(**{name: values[indices] for name, values in vars(self).items()})


@dataclass(frozen=True)
class Source:
    """A reader's result: the usable samples and the counts of the excluded ones."""

    class_names: list[str]
    inputs: Any  # as in `Samples`, or a DataFrame
    labels: np.ndarray
    splits: np.ndarray  # each sample's predefined split, as an index into SPLITS
    total_count: int  # including the excluded samples
    excluded: Counter[str] = field(default_factory=Counter)  # by reason
    file_digests: np.ndarray | None = None
    notes: tuple[str, ...] = ()
    groups: np.ndarray | None = None  # (N,) int64 subject ids; a subject stays in one split
    columns: tuple[str, ...] = ()  # of a text or image table, or of a DataFrame from Python

    @property
    def has_subjects(self) -> bool:
        return self.groups is not None and len(np.unique(self.groups)) < len(self.groups)

    @classmethod
    def from_splits(cls, class_names: list[str], **splits: tuple[np.ndarray, np.ndarray]) -> Self:
        """Build a source without exclusions from the (inputs, labels) of each named split."""
        inputs, labels = map(np.concatenate, zip(*splits.values(), strict=True))
        counts = [len(split_labels) for _, split_labels in splits.values()]
        split_ids = np.repeat(list(map(SPLITS.index, splits)), counts)
        return cls(class_names, inputs, labels.astype(np.int64), split_ids, len(labels))


def hash_contents(inputs: Iterable[Any]) -> np.ndarray:
    """Return an int64 digest of each input, which identifies duplicates across data sets."""
    contents = (item.encode() if isinstance(item, str) else item for item in inputs)
    return np.frombuffer(b"".join(sha256(item).digest()[:8] for item in contents), np.int64)


def to_text_array(items: Iterable[str]) -> np.ndarray:
    return np.array(list(items), dtype=object)
