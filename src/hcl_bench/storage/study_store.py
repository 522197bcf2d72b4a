"""The study store: one file per study in `output_dir/studies`."""

from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

from hcl_bench.console import log_message
from hcl_bench.storage import migrations
from hcl_bench.storage.results import Result, collect_results
from hcl_bench.storage.serialization import CorruptFileError, deserialize_verified, read_document
from hcl_bench.storage.store import RECORD_FILENAME, Store
from hcl_bench.storage.study_record import Study


def get_study_path(output_dir: Path, study_id: str) -> Path:
    return output_dir / "studies" / f"{study_id}.json"


def read_studies(output_dir: Path, study_id: str | None = None) -> Iterator[Study]:
    """Yield the study `study_id`, or all studies. Skip a corrupt file with a warning."""
    for path in sorted(output_dir.glob(f"studies/{study_id or '*'}.json")):
        try:
            yield read_document(path, partial(deserialize_verified, Study))
        except CorruptFileError as error:
            log_message(f"Warning: {error}. Rerun its command to restore it without retraining")


def read_results(output_dir: Path, study_id: str | None = None) -> Iterator[Result]:
    """Yield the results of the study `study_id`, or of all studies and all format 1 runs."""
    store = Store(output_dir)
    read_record = cache(partial(store.read, warn=True))
    for study in read_studies(output_dir, study_id):
        yield from collect_results(study, read_record)
    if not study_id:
        yield from read_format1_results(output_dir)


def read_format1_results(output_dir: Path) -> Iterator[Result]:
    store = Store(output_dir)
    for run_id in filter(partial(store.read, warn=True), migrations.list_format1_ids(output_dir)):
        path = store.get_run_directory(run_id) / RECORD_FILENAME
        yield read_document(path, migrations.migrate_result)
