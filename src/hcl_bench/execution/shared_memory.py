"""Passing an object to worker processes, which all memory-map one copy of its arrays."""

import mmap
import pickle
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
from filelock import FileLock

from hcl_bench.errors import UserError

ALIGNMENT = 64
PREFIX = "hcl_bench-"


@contextmanager
def share_object(value: object) -> Iterator[Path]:
    """Yield a temporary directory from which `read_shared_object` reads `value`."""
    _delete_orphaned_directories()
    with tempfile.TemporaryDirectory(prefix=PREFIX) as name, FileLock(Path(name, ".lock")):
        try:
            _write_object(value, Path(name))
        except OSError as error:
            raise UserError(
                f"cannot write the workers' data to {name}: {error.strerror}. Set TMPDIR to a "
                "directory with more space, or use workers=1"
            ) from error
        yield Path(name)


def _delete_orphaned_directories() -> None:
    """Delete the data that killed studies left behind. A running study holds its lock."""
    for path in Path(tempfile.gettempdir()).glob(f"{PREFIX}*/arrays"):
        with suppress(OSError), FileLock(path.with_name(".lock"), blocking=False):
            shutil.rmtree(path.parent)


def _write_object(value: object, directory: Path) -> None:
    """Pickle `value`, including any classes and functions defined in a notebook or script."""
    buffers: list[pickle.PickleBuffer] = []
    content = cloudpickle.dumps(value, protocol=5, buffer_callback=buffers.append)
    spans, spans_by_address = [], {}
    with (directory / "arrays").open("wb") as file:
        file.write(bytes(ALIGNMENT))  # an empty file cannot be mapped
        for view in (buffer.raw() for buffer in buffers):
            memory = np.frombuffer(view, np.uint8).ctypes.data, view.nbytes
            if memory not in spans_by_address:  # two arrays may be views of the same memory
                spans_by_address[memory] = slice(file.tell(), file.tell() + view.nbytes)
                file.write(view)
                file.write(bytes(-file.tell() % ALIGNMENT))
            spans.append(spans_by_address[memory])
    (directory / "object").write_bytes(pickle.dumps((content, spans)))


def read_shared_object(directory: Path) -> Any:
    content, spans = pickle.loads((directory / "object").read_bytes())
    with (directory / "arrays").open("rb") as file:
        arrays = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
    return pickle.loads(content, buffers=[arrays[span] for span in spans])
