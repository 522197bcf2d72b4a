"""Checkpoint files: written atomically, checksummed, and loaded without executing code."""

import io
import pickle
import zlib
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from pydantic import with_config
from torch import Tensor

from hcl_bench.data.preprocessing.table_encoding import TableEncoding
from hcl_bench.files import atomic_write
from hcl_bench.storage import migrations
from hcl_bench.storage.serialization import (
    FORMAT_VERSION,
    CorruptFileError,
    Document,
    check_format_version,
    deserialize,
    translate_decoding_errors,
)
from hcl_bench.storage.store import RESUME_FILENAME, WEIGHTS_FILENAME
from hcl_bench.training.state import TrainingState

TRAILER_BYTES = 10  # a zip comment: its length in 2 bytes, and a CRC-32 in 8 hexadecimal digits


@with_config(arbitrary_types_allowed=True)
@dataclass(frozen=True, kw_only=True)
class FinalWeights:
    """The content of weights.pt: a final run's best weights and its preprocessing."""

    network: dict[str, Tensor]
    trained_on: Tensor  # sample digests, so that a fine-tuned model is not tested on these samples
    class_names: list[str]
    groups: dict[str, tuple[str, ...]]  # by level
    mean: Tensor
    std: Tensor
    word_vectors: str | None  # WordVectors.key
    table: dict[str, Any] | None = None  # the fields of a TableEncoding
    example: Any = None  # a batch of ones with the inputs' structure, if they have no fixed shape
    stored_size: tuple[int, ...] = ()  # (H, W) of the encoded images; empty means the model's size
    columns: tuple[str, ...] = ()  # the input columns of a DataFrame
    table_path: str | None = None  # with image_directory, where a table's images are looked up
    image_directory: str | None = None


@with_config(arbitrary_types_allowed=True)
@dataclass(frozen=True)
class ResumeCheckpoint:
    """The content of resume.pt: the training state at the end of an epoch."""

    state: TrainingState
    seconds: dict[str, float] = field(default_factory=dict)
    trained_on: Tensor = field(default_factory=lambda: torch.empty(0, dtype=torch.int64))
    class_names: list[str] | None = None


def save_final_weights(run_directory: Path, weights: FinalWeights) -> None:
    _save_checkpoint(run_directory / WEIGHTS_FILENAME, vars(weights))


def load_final_weights(run_directory: Path) -> FinalWeights:
    with translate_decoding_errors(path := run_directory / WEIGHTS_FILENAME):
        weights = deserialize(FinalWeights, migrations.migrate_weights(*_load_checkpoint(path)))
        if weights.table:
            deserialize(TableEncoding, weights.table)  # rejects unknown keys
        return weights


def has_corrupt_weights(run_directory: Path) -> bool:
    """Return True if weights.pt exists and fails its checksum. A report needs no weights."""
    path = run_directory / WEIGHTS_FILENAME
    return path.exists() and not _has_valid_checksum(path.read_bytes())


def save_resume_checkpoint(run_directory: Path, checkpoint: ResumeCheckpoint) -> None:
    state = {
        name: vars(phase) | {"history": [asdict(epoch) for epoch in phase.history]}
        for name, phase in vars(checkpoint.state).items()
    }
    _save_checkpoint(run_directory / RESUME_FILENAME, vars(checkpoint) | {"state": state})


def load_resume_checkpoint(run_directory: Path) -> ResumeCheckpoint:
    with translate_decoding_errors(path := run_directory / RESUME_FILENAME):
        content = migrations.migrate_resume_checkpoint(*_load_checkpoint(path))
        return deserialize(ResumeCheckpoint, content)


def _save_checkpoint(path: Path, content: Document) -> None:
    buffer = io.BytesIO()  # torch's file writer reports a full disk as "unexpected pos"
    torch.save({"format": FORMAT_VERSION, **content}, buffer)
    # Zip checksums omit the central directory, so the comment holds a checksum of the whole file.
    archive = buffer.getbuffer()[:-2]  # the last 2 bytes are the comment's length
    with atomic_write(path) as file:
        file.write(archive)
        file.write(_compute_trailer(archive))


def _compute_trailer(archive: bytes | memoryview) -> bytes:
    return (TRAILER_BYTES - 2).to_bytes(2, "little") + f"{zlib.crc32(archive):08x}".encode()


def _has_valid_checksum(data: bytes) -> bool:
    expected_trailer = _compute_trailer(memoryview(data)[:-TRAILER_BYTES])
    return data.endswith(expected_trailer) or migrations.is_valid_format1_checkpoint(data)


def _load_checkpoint(path: Path) -> tuple[int, Document]:
    """Return the format version and the remaining content of the checkpoint at `path`."""
    try:
        if not _has_valid_checksum(data := path.read_bytes()):  # torch.load verifies no checksum
            raise ValueError("checksum mismatch")
        content = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except (OSError, RuntimeError, ValueError, pickle.UnpicklingError) as error:
        raise CorruptFileError(f"{path} is missing or corrupt") from error
    check_format_version(version := content.pop("format"), path)
    return version, content
