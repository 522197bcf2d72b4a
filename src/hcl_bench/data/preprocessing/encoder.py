"""Encoding raw inputs as model inputs, with statistics fitted on the training split."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hcl_bench.data.dataset import Dataset
from hcl_bench.data.lazy_samples import LazySamples
from hcl_bench.data.preprocessing.posts import strip_post
from hcl_bench.data.preprocessing.table_encoding import TableEncoding
from hcl_bench.data.preprocessing.tokenization import TokenizingReader
from hcl_bench.data.preprocessing.word2vec import WordVectors, load_or_fit_word_vectors
from hcl_bench.errors import UserError
from hcl_bench.settings.schema import InputSpec

MAX_UNKNOWN_TEXT_FRACTION = 0.3

Encoded = np.ndarray | LazySamples  # images (N, H, W, C) or vectors (N, D), not yet standardized


@dataclass(frozen=True)
class Preprocessing:
    """The fitted encoding. It is stored with a run, so that inference matches training."""

    input_shape: tuple[int, ...]
    mean: Tensor = field(default_factory=lambda: torch.zeros(1))  # per channel or feature
    std: Tensor = field(default_factory=lambda: torch.ones(1))
    strip: tuple[str, ...] = ()
    vectors: WordVectors | None = None
    table: TableEncoding | None = None
    spec: InputSpec = field(default_factory=InputSpec)
    stored_size: tuple[int, ...] = ()  # (H, W) of the encoded images; a split resizes each batch
    columns: tuple[str, ...] = ()  # of a DataFrame, if the inputs are read from them by name
    example: Any = None  # a batch with the inputs' structure, if they have no fixed shape
    table_path: str | None = None  # with image_directory, where a table's images are looked up
    image_directory: str | None = None

    def encode_texts(self, texts: Sequence[str]) -> Encoded:
        texts = [strip_post(text, self.strip) for text in texts]
        if self.vectors:
            return self.vectors.embed(texts).astype(np.float32, copy=False)
        return LazySamples(TokenizingReader(texts, self.spec), np.arange(len(texts)))


def preprocess(dataset: Dataset, cache_directory: Path) -> tuple[Preprocessing, list[Encoded]]:
    """Fit the preprocessing, and return it with the encoded inputs of the three splits."""
    settings, inputs = dataset.settings, [split.inputs for split in dataset.splits.values()]
    vectors = None
    if dataset.uses_word2vec:
        corpus_splits = inputs if settings.word2vec.fit_on == "all" else inputs[:1]
        corpus = [strip_post(text, settings.strip) for split in corpus_splits for text in split]
        vectors = load_or_fit_word_vectors(corpus, settings.word2vec, cache_directory)
    preprocessing = Preprocessing(
        dataset.input_shape,
        strip=settings.strip,
        vectors=vectors,
        table=dataset.table,
        spec=dataset.spec,
        columns=dataset.columns,
        table_path=str(settings.path) if dataset.columns and not dataset.is_given else None,
        image_directory=str(settings.image_directory) if settings.image_directory else None,
    )
    if dataset.is_text:
        inputs = [preprocessing.encode_texts(split) for split in inputs]
    if vectors:
        _check_vocabulary_coverage(inputs)
    if isinstance(train := inputs[0], LazySamples):
        return preprocessing, inputs
    mean, std = _scale_pretrained_moments(train, dataset.spec) or _compute_moments(train)
    return replace(preprocessing, mean=mean, std=std, stored_size=train.shape[1:-1]), inputs


def _check_vocabulary_coverage(splits: list[np.ndarray]) -> None:
    is_unknown = np.concatenate([~vectors.any(axis=1) for vectors in splits])
    if is_unknown.mean() > MAX_UNKNOWN_TEXT_FRACTION:
        raise UserError(
            f"{is_unknown.sum():,} of {len(is_unknown):,} texts have no known word: "
            "lower dataset.word2vec.min_count, or use model=huggingface"
        )


def _scale_pretrained_moments(images: np.ndarray, spec: InputSpec) -> tuple[Tensor, Tensor] | None:
    """Return the pretrained mean and std of `spec`, scaled to the range of `images`.

    Floats range from 0 to 1, to 255 or to their maximum. Return None if `spec` has no mean, or
    if there are negative values, whose scale is unknown.
    """
    if not spec.mean or images.min() < 0:
        return None
    is_unit_range = images.dtype != np.uint8 and images.max() <= 1
    white_level = 1.0 if is_unit_range else max(255.0, images.max())
    return white_level * torch.tensor(spec.mean), white_level * torch.tensor(spec.std)


def _compute_moments(inputs: np.ndarray) -> tuple[Tensor, Tensor]:
    """Return the mean and std for each index of the last axis. A zero std is replaced by 1."""
    rows = torch.from_numpy(inputs).flatten(1)
    origin = rows[0].double()  # shifting by one sample avoids catastrophic cancellation
    sums, squares = torch.zeros(2, rows.shape[1], dtype=torch.float64)
    for chunk in rows.split(max(1, 2**18 // rows.shape[1])):
        shifted = chunk.double() - origin
        sums += shifted.sum(dim=0)
        squares += shifted.square_().sum(dim=0)
    means = (origin + sums / len(rows)).view(-1, inputs.shape[-1])  # (pixels, C)
    variances = (squares / len(rows) - (sums / len(rows)) ** 2).view_as(means)
    std = (variances.mean(dim=0) + means.var(dim=0, correction=0)).clamp(min=0).sqrt().float()
    return means.mean(dim=0).float(), std.where(std > 0, 1.0)
