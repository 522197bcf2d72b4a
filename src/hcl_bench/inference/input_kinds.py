"""Converting new raw inputs as a run's training data was converted, with a class for each kind."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Protocol

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from hcl_bench.data.dataset import TABLE_SUFFIXES
from hcl_bench.data.lazy_samples import LazySamples
from hcl_bench.data.preprocessing.encoder import Encoded, Preprocessing
from hcl_bench.data.preprocessing.images import as_image_batch, convert_images
from hcl_bench.data.readers.batch_readers import (
    ArrayReader,
    Collate,
    DatasetReader,
    LabeledBatch,
    SplitReader,
    select_columns,
)
from hcl_bench.data.readers.directories import TEXT_SUFFIXES
from hcl_bench.data.readers.directory_layout import walk_files
from hcl_bench.data.readers.image_files import IMAGE_SUFFIXES, decode_image
from hcl_bench.data.readers.python_datasets import ConcatReader
from hcl_bench.data.readers.table_cells import normalize_text, read_cells
from hcl_bench.data.readers.table_images import resolve_images
from hcl_bench.errors import UserError, format_list, summarize_error
from hcl_bench.inputs import (
    LABEL_KEYS,
    collate_samples,
    get_tensors,
    is_numeric,
    map_inputs,
    split_batch,
    split_label,
    to_inputs,
    to_label_array,
)
from hcl_bench.training.dataloader_split import make_batch_slices

SAMPLE_CHUNK_SIZE = 256  # files and texts that are in memory at once
MAX_MEAN_SHIFT = 20  # in standard deviations, between new and training images' mean pixels


class InputKind(Protocol):
    def encode_chunks(self, raw: Any) -> Iterator[Encoded]:
        """Encode `raw`, which is one sample or many, in consecutive chunks."""


def select_input_kind(preprocessing: Preprocessing, collate: Collate | None = None) -> InputKind:
    if preprocessing.vectors or preprocessing.spec.tokenizer:
        return TextInputs(preprocessing)
    if not preprocessing.input_shape:
        return TensorInputs(preprocessing, collate or collate_samples)
    if len(preprocessing.input_shape) == 3:
        return ImageInputs(preprocessing)
    return VectorInputs(preprocessing)


@dataclass(frozen=True)
class TensorInputs:
    """The inputs of a run of `compare`: arrays, tuples or dicts of them, or a `Dataset`."""

    preprocessing: Preprocessing
    collate: Collate

    def encode_chunks(self, raw: Any) -> Iterator[Encoded]:
        reader = self._create_reader(raw)
        read = ConcatReader([reader], self.preprocessing.example)
        read_with_order = read.read_with_order if reader.reorders_samples() else None
        yield LazySamples(read, np.arange(len(reader)), read_with_order=read_with_order)

    def _create_reader(self, raw: Any) -> SplitReader:
        if isinstance(raw, str | Path | Image.Image | DataLoader | IterableDataset):
            raise UserError(
                f"inputs are a {type(raw).__name__}, but this run was trained on tensors: pass "
                "arrays, or a map-style Dataset with the training set's transform"
            )
        if self._is_dataset(raw):
            _require_samples(raw)
            return DatasetReader(raw, self.collate, self._split_batch)
        fields, labels = split_label(raw) if self._has_label(raw) else (raw, None)
        inputs = to_inputs(self._select_columns(fields))
        first, expected = get_tensors(inputs)[0], get_tensors(self.preprocessing.example)[0]
        if first.dim() == expected.dim() - 1:  # one sample
            inputs = map_inputs(lambda tensor: tensor[None], inputs)
        counts = {tensor.shape[:1].numel() for tensor in get_tensors(inputs)}
        counts |= set() if labels is None else {to_label_array(labels).size}
        if len(counts) > 1:
            raise UserError(
                f"the fields of inputs have different sample counts, {format_list(sorted(counts))}:"
                " pass one batch as a tuple, and several samples as a list"
            )
        _require_samples(placeholders := np.zeros(counts.pop()))
        for tensor in get_tensors(inputs):
            _require_finite(tensor)
        return ArrayReader(inputs, placeholders)

    def _is_dataset(self, raw: Any) -> bool:
        """Return whether `raw` holds samples to collate, as opposed to fields or numbers."""
        if not isinstance(raw, list) or not raw:
            is_array = hasattr(raw, "shape") and hasattr(raw, "__array__")
            return hasattr(raw, "__getitem__") and not (
                is_array or isinstance(raw, tuple | Mapping)
            )
        if np.isscalar(raw[0]) and is_numeric(raw[0]) and self.collate is collate_samples:
            return False
        # A DataLoader returns the fields of a batch as a list.
        batch_rank = get_tensors(self.preprocessing.example)[0].dim()
        return getattr(raw[0], "ndim", None) != batch_rank

    def _select_columns(self, fields: Any) -> Any:
        if isinstance(fields, pd.Series) and self.preprocessing.columns:  # one row
            fields = fields.to_frame().T
        return select_columns(fields, self.preprocessing.columns)

    def _has_label(self, batch: Any) -> bool:
        example = self.preprocessing.example
        if isinstance(batch, Mapping):
            input_keys = example.keys() if isinstance(example, Mapping) else set()
            return len(batch) > 1 and any(
                key in batch and key not in input_keys for key in LABEL_KEYS
            )
        if not isinstance(batch, tuple | list) or len(batch) < 2:
            return False
        if isinstance(batch, list) and np.isscalar(batch[0]):
            return False
        is_nested = len(batch) == 2 and isinstance(batch[0], tuple | list | Mapping)
        return is_nested or len(batch) == len(get_tensors(example)) + 1

    def _split_batch(self, batch: Any) -> LabeledBatch:
        if self._has_label(batch):
            inputs, labels = split_batch(batch)
        else:
            inputs = to_inputs(batch)
            labels = np.zeros(len(get_tensors(inputs)[0]))
        return inputs, labels


@dataclass(frozen=True)
class TextInputs:
    """Strings, text files, directories of them, or the rows of a text table."""

    preprocessing: Preprocessing
    suffixes: ClassVar[set[str]] = TEXT_SUFFIXES

    def encode_chunks(self, raw: Any) -> Iterator[Encoded]:
        if (cells := _select_cells(raw, self.preprocessing.columns)) is not None:
            raw = [" ".join(filter(None, row)) for row in cells.to_numpy()]
        items = _require_samples(list(iterate_items(raw, self.suffixes, path_types=(Path,))))
        for rows in make_batch_slices(len(items), SAMPLE_CHUNK_SIZE):
            yield self.preprocessing.encode_texts([self._read_text(item) for item in items[rows]])

    @staticmethod
    def _read_text(item: Any) -> str:
        if not isinstance(item, str | Path):
            raise UserError(f"inputs must be strings or Paths of text files, got {item!r:.40}")
        try:
            return item.read_text("utf-8-sig") if isinstance(item, Path) else item
        except (OSError, UnicodeDecodeError) as error:
            raise UserError(f"cannot read {item}: {summarize_error(error)}") from error


@dataclass(frozen=True)
class VectorInputs:
    """Feature vectors, or the rows of a table with numeric and categorical columns."""

    preprocessing: Preprocessing

    def encode_chunks(self, raw: Any) -> Iterator[Encoded]:
        if table := self.preprocessing.table:
            rows = read_cells(Path(raw)) if isinstance(raw, str | Path) else raw
            rows = [rows] if isinstance(rows, pd.Series | Mapping) else rows
            rows = pd.DataFrame(rows) if isinstance(rows, list) else rows
            vectors = table.encode(_require_samples(rows))
        else:
            vectors = _to_uint8_or_float32(np.atleast_2d(_require_samples(np.asarray(raw))))
        yield _validate_samples(vectors, self.preprocessing.input_shape)


@dataclass(frozen=True)
class ImageInputs:
    """Arrays, PIL images, image files, directories of them, or the rows of an image table."""

    preprocessing: Preprocessing
    suffixes: ClassVar[set[str]] = IMAGE_SUFFIXES

    def encode_chunks(self, raw: Any) -> Iterator[Encoded]:
        raw = Path(raw) if isinstance(raw, str) else raw
        if (cells := _select_cells(raw, self.preprocessing.columns)) is not None:
            raw = self._resolve_files(cells.iloc[:, 0], raw if isinstance(raw, Path) else None)
        if is_array := isinstance(raw, Tensor | np.ndarray) and is_numeric(raw):
            items = _require_samples(raw[None] if self._is_one_image(raw.shape) else raw)
        else:
            items = _require_samples(list(iterate_items(raw, self.suffixes, (str, Path))))
        for rows in make_batch_slices(len(items), SAMPLE_CHUNK_SIZE):
            batches = [items[rows]] if is_array else map(self._load_image, items[rows])
            images = np.concatenate([self._convert_batch(np.asarray(x)) for x in batches])
            self._validate_pixel_range(images)
            yield images

    @property
    def _sample_shape(self) -> tuple[int, ...]:
        """The (H, W, C) of the training images, before they are resized for a pretrained model."""
        channels, *size = self.preprocessing.input_shape
        return (*(self.preprocessing.stored_size or size), channels)

    def _resolve_files(self, names: pd.Series, table_path: Path | None) -> list[Path]:
        """Find the files of `names` as for `table_path`, which defaults to the training table."""
        table_path = table_path or Path(self.preprocessing.table_path or "DataFrame")
        directory = self.preprocessing.image_directory
        try:
            return resolve_images(names, table_path, Path(directory) if directory else None)
        except OSError as error:
            raise UserError(f"{names.name} needs absolute paths: {error}") from error

    def _is_one_image(self, shape: Sequence[int]) -> bool:
        """Treat three axes as a grayscale batch, unless the first or last is a channel axis."""
        channels = self._sample_shape[2]
        if len(shape) == 3:
            return shape[2] <= 3 if channels == 1 else channels in (shape[0], shape[2])
        return len(shape) == 2

    def _load_image(self, item: Any) -> np.ndarray:
        if not isinstance(item, Path | Image.Image):
            return np.asarray(item)[None]
        try:
            return decode_image(item, max(self._sample_shape[:2]))[None]
        except Exception as error:  # Pillow's decoders raise many exception types
            raise UserError(f"cannot read image {item}: {summarize_error(error)}") from error

    def _convert_batch(self, array: np.ndarray) -> np.ndarray:
        if array.ndim not in (3, 4):
            raise UserError(f"inputs have shape {array.shape}, but must be a batch of images")
        height, width, channels = shape = self._sample_shape
        array = _to_uint8_or_float32(array if array.shape[1:] == shape else as_image_batch(array))
        images = convert_images(
            array, channels, height, width, self.preprocessing.spec.interpolation
        )
        return _validate_samples(images, shape)

    def _validate_pixel_range(self, images: np.ndarray) -> None:
        mean, std = float(self.preprocessing.mean.mean()), float(self.preprocessing.std.mean())
        is_rescaled = images.dtype != np.uint8 and 0 < np.abs(images).max() <= 5 < std / 2
        if is_rescaled or abs(images.mean() - mean) > MAX_MEAN_SHIFT * std:
            raise UserError(
                f"pixels range from {images.min():.3g} to {images.max():.3g}, but must be in "
                f"the training data's range, with mean {mean:.3g} and std {std:.3g}"
                + (", as with pixels from 0 to 255" if 10 < std < 128 else "")
            )


def is_table_file(path: Path) -> bool:
    return path.suffix.lower() in set(TABLE_SUFFIXES) - TEXT_SUFFIXES


def _select_cells(raw: Any, columns: Sequence[str]) -> pd.DataFrame | None:
    """Return the `columns` of a table, a table file or a row as strings, and otherwise None."""
    if isinstance(raw, Path) and is_table_file(raw):
        raw = read_cells(raw)
    elif isinstance(raw, pd.Series) and [raw.name] == list(columns):
        raw = raw.to_frame()
    elif isinstance(raw, Mapping) or (isinstance(raw, pd.Series) and raw.index.isin(columns).any()):
        raw = pd.DataFrame([raw])
    if not isinstance(raw, pd.DataFrame):
        return None
    if not columns and raw.shape[1] != 1:
        raise UserError(
            f"this run stores no column names: pass one of the DataFrame's {format_list(raw)}"
        )
    table = select_columns(raw.rename(columns=lambda name: normalize_text(str(name))), columns)
    return _require_samples(table).astype("string").fillna("").map(normalize_text)


def iterate_items(
    raw: Any, suffixes: set[str], path_types: tuple[type, ...], is_sorted: bool = True
) -> Iterator[Any]:
    """Yield the items of `raw`, replacing a directory by its files with one of `suffixes`.

    Without `is_sorted`, only the listing of the current subdirectory is held in memory.
    """
    for item in [raw] if isinstance(raw, str | Path | Image.Image) else raw:
        if not isinstance(item, path_types):
            yield item
        elif (path := Path(item).expanduser()).is_dir():  # type: ignore[arg-type]
            files: Iterator[Path] = filter(
                lambda file: file.suffix.lower() in suffixes, walk_files(path)
            )
            files = iter(sorted(files)) if is_sorted else files
            if not (first_file := next(files, None)):
                raise UserError(f"{path} has no files that end in {format_list(sorted(suffixes))}")
            yield first_file
            yield from files
        else:
            yield path


def _require_samples(samples: Any) -> Any:
    if hasattr(samples, "__len__") and not len(samples):
        raise UserError("inputs have no samples")
    return samples


def _require_finite(values: Tensor) -> None:
    if not values.isfinite().all():
        raise UserError("inputs must be finite numbers, got NaN or infinity")


def _validate_samples(samples: np.ndarray, sample_shape: tuple[int, ...]) -> np.ndarray:
    if samples.shape[1:] != sample_shape:
        raise UserError(
            f"inputs have shape {samples.shape}, but the expected sample shape is {sample_shape}"
        )
    samples = np.require(samples, requirements=("C", "W"))
    _require_finite(torch.from_numpy(samples))
    return samples


def _to_uint8_or_float32(array: np.ndarray) -> np.ndarray:
    return array if array.dtype == np.uint8 else array.astype(np.float32, copy=False)
