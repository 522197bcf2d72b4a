"""Splits that are read through a `DataLoader`, and so may be larger than memory."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from hcl_bench.data.lazy_samples import LazySamples
from hcl_bench.inputs import Inputs, map_inputs
from hcl_bench.training.hardware import Hardware

Batch = tuple[Inputs, Tensor]


@dataclass(frozen=True)
class DataLoaderSplit:
    """Has the interface of `DeviceSplit`, and does not standardize its inputs."""

    samples: LazySamples
    labels: Tensor
    hardware: Hardware
    worker_count: int = 0

    def __len__(self) -> int:
        return len(self.labels)

    def select_samples(self, indices: np.ndarray) -> Self:
        return replace(self, samples=self.samples[indices], labels=self.labels[indices])

    def iterate_batches(self, batch_size: int) -> Iterator[Batch]:
        """Yield batches in sample order, which predictions, GDV and probes rely on."""
        if self.samples.read_with_order:
            # A model may require the collated order, so only single samples satisfy both.
            batches = list(np.arange(len(self))[:, None])
        else:
            slices = make_batch_slices(len(self), batch_size)
            batches = [np.arange(rows.start, rows.stop) for rows in slices]
        return map(self.get_batch, self._load_batches(batches, first_seed=0))

    def iterate_steps(self, batches: Tensor) -> Iterator[Batch]:
        """Load an epoch's batches, with random transforms seeded from torch's current seed."""
        return self._load_batches(list(batches[:, 0].cpu().numpy()), torch.initial_seed())

    def get_batch(self, step: Batch) -> Batch:
        (inputs, labels), device = step, self.hardware.device
        return map_inputs(lambda tensor: tensor.to(device), inputs), labels.to(device)

    def _load_batches(self, batches: list[np.ndarray], first_seed: int) -> Iterator[Batch]:
        source: Any = _BatchDataset(self.samples, batches, first_seed)
        if self.worker_count:
            source = DataLoader(
                source,
                batch_size=None,
                collate_fn=tuple,
                num_workers=self.worker_count,
                # The spawn method cannot pickle classes that are defined in a notebook.
                multiprocessing_context="fork" if sys.platform == "linux" else None,
                generator=torch.Generator(),  # keeps the loader from advancing dropout's generator
            )
        else:  # a loader's bookkeeping outlasts reading a small batch
            source = map(source.__getitem__, range(len(source)))
        return ((inputs, self.labels[indices]) for inputs, indices in source)


def make_batch_slices(size: int, batch_size: int) -> list[slice]:
    """Slice into batches, avoiding a last batch of one: it breaks models that call squeeze()."""
    starts = range(0, max(1, size - 1), batch_size)
    return [slice(start, end) for start, end in zip(starts, [*starts[1:], size], strict=True)]


@dataclass(frozen=True)
class _BatchDataset:
    samples: LazySamples
    batches: Sequence[np.ndarray]
    first_seed: int

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, step: int) -> tuple[Inputs, np.ndarray]:
        return self.samples.read_indexed_batch(self.batches[step], (self.first_seed + step) % 2**32)
