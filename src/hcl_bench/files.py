"""Atomic file writes, content digests and report paths."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import BinaryIO

from hcl_bench.errors import UserError


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` on success.

    Callers hold a lock, so the temporary name is fixed, and a killed writer's file is overwritten.
    """
    temporary_path = path.with_name(path.name + ".partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary_path.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(
            f"cannot write {path}: {error.strerror}. Finished runs are intact: "
            "fix the error and repeat the command"
        ) from error


def write_json(path: Path, content: object) -> None:
    with atomic_write(path) as file:
        file.write(json.dumps(content).encode())


def compute_digest(content: object, length: int = 16) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:length]


def make_report_path(output_dir: Path) -> Path:
    """Return a timestamped report directory, named like hydra.sweep.dir, without creating it."""
    return output_dir / "reports" / f"{datetime.now():%Y-%m-%d_%H-%M-%S_%f}"
