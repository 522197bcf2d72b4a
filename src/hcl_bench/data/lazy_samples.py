"""Samples that are read one batch at a time and passed to the model unchanged."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch

from hcl_bench.inputs import Inputs

Rows = Sequence[int] | np.ndarray
Reader = Callable[[Rows], Inputs]  # maps row indices to a batch


@dataclass(frozen=True)
class LazySamples:
    """The subset `rows` of the samples that `read` returns.

    If `read` has random transforms, `read_unaugmented` replaces it in the held-out splits.
    """

    read: Reader
    rows: np.ndarray
    # Of all the reader's samples, not only `rows`.
    digests: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    are_vectors: bool = False  # equal feature vectors do not count as duplicates
    read_unaugmented: Reader | None = None
    # Set if the collate function reorders a batch. It also returns each sample's index in its rows.
    read_with_order: Callable[[Rows], tuple[Inputs, np.ndarray]] | None = None
    runs_user_code: bool = True  # if not, a read needs no seed, which is slow to set

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, indices: np.ndarray) -> Self:
        return replace(self, rows=self.rows[indices])

    def select_split(self, split: str, rows: np.ndarray) -> Self:
        if split == "train" or not self.read_unaugmented:
            return replace(self, rows=rows)
        return replace(self, read=self.read_unaugmented, rows=rows)

    def batch(self, indices: Rows, seed: int = 0) -> Inputs:
        """Read the samples at `indices`. `seed` fixes transforms across variants and workers."""
        with use_seed(seed) if self.runs_user_code else nullcontext():
            return self.read(self.rows[indices])

    def read_indexed_batch(self, indices: np.ndarray, seed: int) -> tuple[Inputs, np.ndarray]:
        """Return the batch of `indices`, and `indices` in the order of its samples."""
        if not self.read_with_order or len(indices) == 1:
            return self.batch(indices, seed), indices
        with use_seed(seed):
            inputs, order = self.read_with_order(self.rows[indices])
        return inputs, indices[order]


@contextmanager
def use_seed(seed: int) -> Iterator[None]:
    """Seed the global Python, NumPy and torch generators, and restore their states on exit."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
