"""`hcl-bench list`. It never imports torch, and caches what it computes from records.

A cached outcome is valid until its study, one of its record files or this package changes. A run
that two studies share counts toward the disk use of both.
"""

import json
import os
from argparse import Namespace
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from filelock import FileLock

import hcl_bench
from hcl_bench.cli.commands.formatting import format_size
from hcl_bench.console import create_progress_bar, log_message
from hcl_bench.errors import UserError
from hcl_bench.files import compute_digest, write_json
from hcl_bench.settings.registry import get_builtin_variants
from hcl_bench.storage.serialization import serialize
from hcl_bench.storage.store import RECORD_FILENAME, Store
from hcl_bench.storage.study_index import StudyEntry, read_study_index

CACHE_FILENAME = ".list_cache.json"
COLUMNS = ("Name", "Id", "Date", "Data", "Model", "Runs", "Seeds", "Disk", "Best run", "Verdict")


def execute_command(options: Namespace) -> int:
    store, entries = Store(options.output_dir), read_study_index(options.output_dir)
    previous_outcomes, outcomes = _read_cache(store), {}
    code_files = sorted(Path(hcl_bench.__file__).parent.rglob("*.py"))
    code_key = [[_get_file_version(path.stat()) for path in code_files], get_builtin_variants()]
    lines = [list(COLUMNS)]
    for entry in create_progress_bar(entries, unit="study"):
        # Scanned before they are read, so that a concurrent write invalidates the outcome.
        disk_use, record_versions = _scan_runs(store, entry)
        key = compute_digest([code_key, serialize(entry.study), record_versions])
        outcomes[key] = previous_outcomes.get(key) or _compute_outcome(entry, store)
        study = entry.study
        fields = outcomes[key] | {
            "Name": study.name,
            "Id": entry.id,
            "Date": f"{datetime.fromisoformat(study.started).astimezone():%Y-%m-%d %H:%M}",
            "Data": study.conditions.dataset.name,
            "Model": study.conditions.model.name,
            "Runs": f"{len(record_versions)}/{len(entry.run_ids)}",
            "Disk": format_size(disk_use),
        }
        lines.append([" ".join((fields[column] or "-").split()) for column in COLUMNS])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        log_message("  ".join(map(str.ljust, line, widths)).rstrip())
    if outcomes != previous_outcomes:
        _write_cache(store, outcomes)
    return 0


def _compute_outcome(entry: StudyEntry, store: Store) -> dict[str, str]:
    from hcl_bench.cli.commands.study_outcome import compute_outcome  # SciPy is slow to load

    return compute_outcome(entry, store)


def _scan_runs(store: Store, entry: StudyEntry) -> tuple[int, dict[str, list[int]]]:
    """Return the bytes in the run directories of `entry`, and the version of each record file."""
    disk_use, record_versions = 0, {}
    for run_id in entry.run_ids:
        with suppress(FileNotFoundError), os.scandir(store.get_run_directory(run_id)) as files:
            for file in files:
                with suppress(FileNotFoundError):  # a running study renames and deletes files
                    disk_use += file.stat().st_size
                    if file.name == RECORD_FILENAME:
                        record_versions[run_id] = _get_file_version(file.stat())
    return disk_use, record_versions


def _get_file_version(status: os.stat_result) -> list[int]:
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _read_cache(store: Store) -> dict[str, dict[str, str]]:
    with suppress(OSError, ValueError, TypeError):
        checksum, outcomes = json.loads((store.root / CACHE_FILENAME).read_bytes())
        if checksum == compute_digest(outcomes):
            return outcomes
    return {}


def _write_cache(store: Store, outcomes: dict[str, dict[str, str]]) -> None:
    path = store.root / CACHE_FILENAME
    # The store may be read-only, or another `list` may be writing. Timeout is an OSError.
    with suppress(OSError, UserError), FileLock(path.with_suffix(".lock"), blocking=False):
        write_json(path, [compute_digest(outcomes), outcomes])
