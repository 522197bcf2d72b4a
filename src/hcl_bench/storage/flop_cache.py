"""A cache of FLOP counts in `output_dir`: torch's counter takes seconds to import."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from filelock import FileLock

from hcl_bench.errors import UserError
from hcl_bench.files import write_json
from hcl_bench.storage.serialization import (
    deserialize_verified,
    read_document,
    serialize_with_checksum,
)


@dataclass(frozen=True)
class FlopCount:
    sample_flops: int


def read_flop_count(output_dir: Path, key: str) -> int | None:
    """Return the count that is cached under `key`, or None if it is missing or unreadable."""
    with suppress(OSError, UserError):
        decode = partial(deserialize_verified, FlopCount)
        return read_document(_get_path(output_dir, key), decode).sample_flops
    return None


def write_flop_count(output_dir: Path, key: str, sample_flops: int) -> None:
    path = _get_path(output_dir, key)
    with FileLock(path.with_name(".lock")):
        write_json(path, serialize_with_checksum(FlopCount(sample_flops)))


def _get_path(output_dir: Path, key: str) -> Path:
    return output_dir / ".flop_cache" / f"{key}.json"
