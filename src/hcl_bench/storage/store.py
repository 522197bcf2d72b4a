"""The run store: one directory per run in `output_dir/runs`, named by the run's id."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from hcl_bench.console import log_message
from hcl_bench.files import write_json
from hcl_bench.storage import migrations
from hcl_bench.storage.record import Record
from hcl_bench.storage.run import Run
from hcl_bench.storage.serialization import (
    CorruptFileError,
    Document,
    deserialize_verified,
    read_document,
    serialize_with_checksum,
)

RECORD_FILENAME, WEIGHTS_FILENAME, RESUME_FILENAME = "record.json", "weights.pt", "resume.pt"


def decode_record(document: Document) -> Record:
    if document["format"] == 1:
        return migrations.migrate_record(document)
    return deserialize_verified(Record, document)


def read_record(run_directory: Path) -> Record:
    return read_document(run_directory / RECORD_FILENAME, decode_record)


class StoredRun(NamedTuple):
    """A record, and the directory that holds its weights."""

    record: Record
    directory: Path


@dataclass(frozen=True)
class Store:
    """Run records and weights. Processes may share a store, and copying files merges two."""

    root: Path

    @property
    def word_vectors(self) -> Path:
        return self.root / "word2vec"

    def get_run_directory(self, run_id: str) -> Path:
        return self.root / "runs" / run_id

    def get_run_lock(self, run_id: str) -> FileLock:
        """Return a lock that the OS releases when its process exits, so a killed run can resume."""
        self.get_run_directory(run_id).mkdir(parents=True, exist_ok=True)
        return FileLock(self.get_run_directory(run_id) / ".lock")

    def is_locked(self, run_id: str) -> bool:
        try:
            with self.get_run_lock(run_id).acquire(blocking=False):
                return False
        except Timeout:
            return True

    def read(self, run_id: str, warn: bool = False) -> Record | None:
        """Return the record of `run_id`, or None if it is missing or corrupt."""
        run_directory = self.get_run_directory(run_id)
        try:
            record = read_record(run_directory)
            if record.run.id != run_id:
                raise CorruptFileError(
                    f"{run_directory / RECORD_FILENAME} belongs to run {record.run.id}"
                )
        except FileNotFoundError:
            return None
        except CorruptFileError as error:
            if warn:
                log_message(f"Warning: {error}, so the run is treated as untrained")
            return None
        return record

    def write(self, record: Record) -> None:
        """Store `record` and, unless the run failed, delete its resume and temporary files."""
        run_directory = self.get_run_directory(record.run.id)
        write_json(run_directory / RECORD_FILENAME, serialize_with_checksum(record))
        if record.status != "failed":
            for path in (run_directory / RESUME_FILENAME, *run_directory.glob("*.partial")):
                path.unlink(missing_ok=True)

    def delete_unevaluated_weights(self, run_id: str) -> None:
        """Delete a search trial's weights, unless a study reports the run or is working on it."""
        with suppress(Timeout), self.get_run_lock(run_id).acquire(blocking=False):
            path = self.get_run_directory(run_id) / WEIGHTS_FILENAME
            if path.exists() and (record := self.read(run_id)) and not record.measurements:
                path.unlink()

    def find_previous_run(self, run: Run, fingerprint: str, warn: bool = False) -> StoredRun | None:
        """Return an earlier result of the same training as `run`, ignoring failures."""
        record = self.read(run.id, warn)
        if record and record.status != "failed":
            return StoredRun(record, self.get_run_directory(run.id))
        if record := self._find_format1_record(run, fingerprint):
            migrated = replace(record, run=run, measurements={})  # format 1 stored no predictions
            return StoredRun(migrated, self.get_run_directory(record.run.id))
        return None

    def _find_format1_record(self, run: Run, fingerprint: str) -> Record | None:
        """Return the completed format 1 record of the same training as `run`, if any."""
        if not self._format1_index:
            return None
        return self._format1_index.get(migrations.compute_lookup_id(run, fingerprint))

    @cached_property
    def _format1_index(self) -> dict[str, Record]:
        run_ids = migrations.list_format1_ids(self.root)
        return migrations.index_format1_records(map(self.read, run_ids))
