"""The behavior store: content-addressed probe results in `output_dir/behaviors`.

Every command probes again, including a dry run. On one core of an AMD EPYC, a probe takes 0.05 s
for LeNet-5, 0.6 s for ResNet18 and 2.6 s for ResNet50 at 224 pixels.
"""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from hcl_bench.files import compute_digest, write_json
from hcl_bench.storage.serialization import (
    CorruptFileError,
    deserialize_verified,
    read_document,
    serialize,
    serialize_with_checksum,
)

Behavior = dict[str, list[float]]  # a short vector for each probed quantity


@dataclass(frozen=True, kw_only=True)
class BehaviorRecord:
    """What a model or method computed when runs with the revision `source` were requested."""

    source: str | None  # ModelSpec.source or MethodSpec.source
    code: str | None  # CodeHashes.normalized; None for built-in code
    behavior: Behavior


@dataclass(frozen=True)
class BehaviorStore:
    """The records of one model or method. Copying files merges two stores."""

    output_dir: Path
    key: str

    @property
    def directory(self) -> Path:
        return self.output_dir / "behaviors" / self.key

    def get_path(self, record: BehaviorRecord) -> Path:
        return self.directory / f"{compute_digest(serialize(record))}.json"

    def read_records(self) -> tuple[list[BehaviorRecord], set[Path]]:
        """Return the intact records, and the paths of the corrupt ones."""
        records, corrupt_paths = [], set()
        for path in sorted(self.directory.glob("*.json")):
            try:
                records.append(read_document(path, partial(deserialize_verified, BehaviorRecord)))
            except CorruptFileError:
                corrupt_paths.add(path)
        return records, corrupt_paths

    def write(self, record: BehaviorRecord) -> None:
        write_json(self.get_path(record), serialize_with_checksum(record))
