"""Reading .npz files. Sizes are checked from the headers, and inputs are read in chunks."""

import math
import zipfile
import zlib
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.lib import format as npy

from hcl_bench.data.limits import check_size
from hcl_bench.data.preprocessing.images import as_image_batch
from hcl_bench.data.readers.labels import encode_labels, normalize_labels
from hcl_bench.data.readers.split_names import SPLIT_PATTERNS, match_split_names, split_identifier
from hcl_bench.data.samples import SPLITS, Source
from hcl_bench.data.splitting import BYTE_CHUNK_SIZE
from hcl_bench.errors import UserError, format_list, summarize_error

INPUT_WORDS = {"x", "images", "features", "data", "inputs", "texts"}
LABEL_WORDS = {"y", "labels", "target", "targets"}


class Header(NamedTuple):
    shape: tuple[int, ...]
    is_fortran: bool
    dtype: np.dtype

    @property
    def memory_dtype(self) -> np.dtype:
        is_text = self.dtype.kind == "U"
        return np.dtype(object if is_text else np.uint8 if self.dtype == np.uint8 else np.float32)

    @property
    def memory_bytes(self) -> int:
        dtype = self.dtype if self.dtype.kind in "SU" else self.memory_dtype
        return math.prod(self.shape) * dtype.itemsize


def read_npz(path: Path, max_gb: float = np.inf, class_names: list[str] | None = None) -> Source:
    try:
        with zipfile.ZipFile(path) as archive:
            return _read_archive(archive, path, max_gb, class_names)
    except UserError:
        raise
    except (OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"cannot read {path} as an .npz ({summarize_error(error)})") from error


def _read_archive(
    archive: zipfile.ZipFile, path: Path, max_gb: float, class_names: list[str] | None
) -> Source:
    files = {name.removesuffix(".npy"): partial(archive.open, name) for name in archive.namelist()}
    keys = _match_split_keys(path, [key for key in files if key != "class_names"])
    used_keys = {"class_names"}.union(*keys.values())
    headers = {key: _read_header(key, files[key]()) for key in files if key in used_keys}
    check_size(sum(header.memory_bytes for header in headers.values()), max_gb)
    if class_names is None and "class_names" in files:
        class_names = npy.read_array(files["class_names"]()).astype(str).tolist()

    labels = [_read_labels(y, files[y]()) for _, y in keys.values()]
    counts, train_header = list(map(len, labels)), headers[keys["train"][0]]
    for (x, y), count in zip(keys.values(), counts, strict=True):
        _check_inputs(x, headers[x], train_header)
        if headers[x].shape[0] != count:
            raise UserError(f"{x} has {headers[x].shape[0]} samples and {y} has {count}")

    sample_shape = _to_channels_last(np.empty((0, *train_header.shape[1:]))).shape[1:]
    inputs = np.empty((sum(counts), *sample_shape), train_header.memory_dtype)
    for (x, _), part in zip(keys.values(), np.split(inputs, np.cumsum(counts)[:-1]), strict=True):
        _read_into(part, x, files[x]())
    class_names, class_indices = encode_labels(np.concatenate(labels), class_names)
    unused = format_list(key for key in files if key not in used_keys)
    notes = (f"arrays that are neither inputs nor labels: {unused}",) * bool(unused)
    splits = np.repeat([SPLITS.index(split) for split in keys], counts)
    return Source(class_names, inputs, class_indices, splits, sum(counts), notes=notes)


def _match_split_keys(path: Path, keys: list[str]) -> dict[str, list[str]]:
    """Return each split's [input key, label key], from keys such as `x` and `val_labels`."""
    keys_by_split = {}
    for split in SPLIT_PATTERNS:
        split_keys = [key for key in keys if split in (match_split_names(key) or ["train"])]
        input_keys = [key for key in split_keys if INPUT_WORDS & {*split_identifier(key)}]
        label_keys = [key for key in split_keys if LABEL_WORDS & {*split_identifier(key)}]
        if len(input_keys) == len(label_keys) == 1:
            keys_by_split[split] = input_keys + label_keys
        elif split_keys or split == "train":
            raise UserError(
                f"{path} has the keys {format_list(keys)}, but needs x and y, "
                "or x_train and y_train, and may add x_test and y_test"
            )
    return keys_by_split


def _read_header(key: str, file: IO[bytes]) -> Header:
    is_first_version = npy.read_magic(file) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    header = Header(*read_header(file))
    if header.dtype.hasobject:
        raise UserError(f"{key} contains Python objects: save text with .astype(str)")
    return header


def _check_inputs(key: str, header: Header, train: Header) -> None:
    kind, ndim = header.dtype.kind, len(header.shape)
    if not (ndim == 1 if kind == "U" else kind in "biuf" and 2 <= ndim <= 4) or 0 in header.shape:
        raise UserError(
            f"{key} is {header.dtype} of shape {header.shape}, but must contain numbers shaped "
            "(N, D), (N, H, W), (N, H, W, C) or (N, C, H, W), or N texts"
        )
    if header.shape[1:] != train.shape[1:] or header.memory_dtype != train.memory_dtype:
        raise UserError(
            f"{key} is {header.dtype} of shape {header.shape}, but the training inputs are "
            f"{train.dtype} of shape {train.shape}: sample shape and type must match"
        )


def _read_into(destination: np.ndarray, key: str, file: IO[bytes]) -> None:
    shape, is_fortran, dtype = _read_header(key, file)
    row_bytes = math.prod(shape[1:]) * dtype.itemsize
    chunk_size = len(destination) if is_fortran else max(1, BYTE_CHUNK_SIZE // row_bytes)
    invalid_rows: list[int] = []
    for start in range(0, len(destination), chunk_size):
        chunk = destination[start : start + chunk_size]
        values = np.frombuffer(file.read(len(chunk) * row_bytes), dtype)
        values = values.reshape((len(chunk), *shape[1:]), order="F" if is_fortran else "C")
        with np.errstate(over="ignore"):
            chunk[:] = _to_channels_last(values)
        if chunk.dtype == np.float32:
            is_finite = np.isfinite(chunk).reshape(len(chunk), -1).all(axis=1)
            invalid_rows += list(start + np.flatnonzero(~is_finite))
    if rows := format_list(invalid_rows, 10):
        raise UserError(f"{key} has NaN or infinite features in rows {rows}")


def _to_channels_last(array: np.ndarray) -> np.ndarray:
    return as_image_batch(array) if array.ndim > 2 else array


def _read_labels(key: str, file: IO[bytes]) -> np.ndarray:
    array = npy.read_array(file)
    if array.ndim == 0 or array.size != len(array):
        raise UserError(f"{key} has shape {array.shape}, but must contain one label per sample")
    labels = normalize_labels(array.reshape(-1), key)
    return np.char.strip(labels) if labels.dtype.kind == "U" else labels
