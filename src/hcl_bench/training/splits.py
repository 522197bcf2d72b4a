"""Splits that are held on the device, where a batch is an index lookup."""

import math
from collections.abc import Iterator
from copy import copy
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate, pad

from hcl_bench.data.preprocessing.encoder import Encoded, Preprocessing
from hcl_bench.training.dataloader_split import DataLoaderSplit, make_batch_slices
from hcl_bench.training.hardware import Hardware

PADDING = 4


class DeviceSplit:
    """One split, stored in its original dtype and standardized one batch at a time."""

    def __init__(
        self, inputs: Tensor, labels: Tensor, preprocessing: Preprocessing, hardware: Hardware
    ) -> None:
        self.hardware, self.image_size = hardware, preprocessing.input_shape[1:]
        self.inputs = inputs.to(hardware.device)  # (N, H, W, C) or (N, D); bytes stay bytes
        self.interpolation = preprocessing.spec.interpolation
        self.labels = labels.to(hardware.device)
        # Expanded to a sample's shape: broadcasting over three channels does not vectorize.
        self.mean, self.scale = (
            moment.expand(inputs.shape[1:]).contiguous().to(hardware.device)
            for moment in (preprocessing.mean, 1 / preprocessing.std)
        )

    def __len__(self) -> int:
        return len(self.labels)

    def select_samples(self, indices: np.ndarray) -> Self:
        subset, rows = copy(self), torch.as_tensor(indices, device=self.inputs.device)
        subset.inputs, subset.labels = self.inputs[rows], self.labels[rows]
        return subset

    def iterate_batches(self, batch_size: int) -> Iterator[tuple[Tensor, Tensor]]:
        for rows in make_batch_slices(len(self), batch_size):
            yield self._standardize(self.inputs[rows]), self.labels[rows]

    def iterate_steps(self, batches: Tensor) -> Iterator[Tensor]:
        return iter(batches)

    def get_batch(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Return inputs and labels for `indices`, one step of `sample_epoch_batches`."""
        inputs = self.inputs.index_select(0, indices[0])
        if len(indices) > 1:
            inputs = crop_and_flip(inputs, *indices[1:])
        return self._standardize(inputs), self.labels.index_select(0, indices[0])

    def _standardize(self, inputs: Tensor) -> Tensor:
        inputs = inputs.to(torch.float32, copy=True).sub_(self.mean).mul_(self.scale)
        if inputs.dim() == 2:
            return inputs
        images = inputs.permute(0, 3, 1, 2)  # a channels-last view
        if images.shape[2:] != self.image_size:  # a pretrained model's size, which is never stored
            is_downscaled = self.image_size[0] < images.shape[2]
            images = interpolate(
                images, self.image_size, mode=self.interpolation, antialias=is_downscaled
            )
        if self.hardware.channels_last:
            return images
        return images.clone(memory_format=torch.contiguous_format)


Split = DeviceSplit | DataLoaderSplit


class Splits(NamedTuple):
    train: Split
    validation: Split
    test: Split


def make_split(
    inputs: Encoded,
    preprocessing: Preprocessing,
    hardware: Hardware,
    labels: np.ndarray | None = None,
    loader_workers: int = 0,
) -> Split:
    classes = torch.from_numpy(np.zeros(len(inputs), np.int64) if labels is None else labels)
    if isinstance(inputs, np.ndarray):
        return DeviceSplit(torch.as_tensor(inputs), classes, preprocessing, hardware)
    return DataLoaderSplit(inputs, classes, hardware, loader_workers)


def sample_epoch_batches(
    size: int, batch_size: int, augment: bool, seed: list[int], view_count: int = 1
) -> Tensor:
    """Return (steps, 1 or 4, views · batch): sample indices and, with `augment`, top, left, flip.

    The last batch is padded from the first, so that all have one shape: batch normalization
    never gets a single sample, and one CUDA graph serves every step. The first view does not
    depend on `view_count`, so that all variants share it.
    """
    generator = np.random.default_rng(seed)
    batch_size = min(batch_size, size)
    shape = (math.ceil(size / batch_size), batch_size)
    indices = np.resize(generator.permutation(size), shape)
    bounds = (2 * PADDING + 1, 2 * PADDING + 1, 2) if augment else ()
    views = [
        np.stack([indices, *(generator.integers(high, size=shape) for high in bounds)], axis=1)
        for _ in range(view_count)
    ]
    return torch.from_numpy(np.concatenate(views, axis=2))


def crop_and_flip(images: Tensor, top: Tensor, left: Tensor, flip: Tensor) -> Tensor:
    count, height, width, channels = images.shape
    padded = pad(images, (0, 0, PADDING, PADDING, PADDING, PADDING))
    sample, row, column = (torch.arange(n, device=images.device) for n in (count, height, width))
    rows = (sample * padded.shape[1] + top)[:, None] + row  # (B, H), counted over the batch
    columns = left[:, None] + torch.where(flip[:, None] == 1, width - 1 - column, column)  # (B, W)
    pixels = rows[:, :, None] * padded.shape[2] + columns[:, None, :]  # (B, H, W)
    return padded.view(-1, channels).index_select(0, pixels.view(-1)).view(images.shape)
