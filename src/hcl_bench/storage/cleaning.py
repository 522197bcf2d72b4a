"""Deletion of the checkpoints of selected studies. Records are never deleted."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from hcl_bench.errors import UserError, format_list
from hcl_bench.storage.store import RECORD_FILENAME, RESUME_FILENAME, WEIGHTS_FILENAME, Store
from hcl_bench.storage.study_index import StudyEntry, read_study_index, select_studies
from hcl_bench.storage.study_record import Conditions
from hcl_bench.storage.weight_references import list_references


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint file of a selected study."""

    path: Path
    size: int
    retention_reason: str | None  # None if the file may be deleted


def list_checkpoints(output_dir: Path, selectors: Sequence[str]) -> list[Checkpoint]:
    """Return the checkpoints of the studies whose name or id is among `selectors`."""
    store, study_paths = Store(output_dir), sorted(output_dir.glob("studies/*.json"))
    entries = read_study_index(output_dir)
    readable_ids = {entry.id for entry in entries}
    if unreadable := [path for path in study_paths if path.stem not in readable_ids]:
        raise UserError(
            f"cannot tell which runs {format_list(unreadable, 4)} uses: repeat its command to "
            "restore the file, or delete it"
        )
    selected = select_studies(entries, selectors)
    # A run that several selected studies share is retained if any of them needs it.
    reasons = dict(_iterate_external_uses(store, entries, selected))
    for run_id, reason in _iterate_fine_tuning_sources(store, entries, selected):
        reasons |= dict.fromkeys(_get_paths(store, run_id), reason)
    for entry in selected:
        reasons |= dict(_iterate_pending_uses(store, entry))
    checkpoints = []
    for run_id in sorted({run_id for entry in selected for run_id in entry.run_ids}):
        for path in _get_paths(store, run_id):
            with suppress(FileNotFoundError):
                checkpoints.append(Checkpoint(path, path.stat().st_size, reasons.get(path)))
    return checkpoints


def delete_checkpoints(
    output_dir: Path, selectors: Sequence[str], confirmed: Sequence[Checkpoint]
) -> list[Checkpoint]:
    """Delete and return those of the `confirmed` checkpoints that may still be deleted."""
    store, deleted, confirmed_set = Store(output_dir), [], set(confirmed)
    # A study that started during the confirmation is listed again, and no other can start.
    directory = output_dir / "studies"
    with FileLock(directory / ".lock") if directory.is_dir() else nullcontext():
        for checkpoint in list_checkpoints(output_dir, selectors):
            if checkpoint in confirmed_set and not checkpoint.retention_reason:
                lock = store.get_run_lock(checkpoint.path.parent.name)
                with suppress(Timeout), lock.acquire(blocking=False):
                    checkpoint.path.unlink(missing_ok=True)
                    deleted.append(checkpoint)
    return deleted


def _iterate_external_uses(
    store: Store, entries: Sequence[StudyEntry], selected: Sequence[StudyEntry]
) -> Iterator[tuple[Path, str]]:
    """Yield each checkpoint of the `selected` studies that another study uses, with the reason."""
    selected_ids = {entry.id for entry in selected}
    run_ids = {run_id for entry in selected for run_id in entry.run_ids}
    for entry in entries:
        used_ids = set[str]()
        if entry.id not in selected_ids:
            used_ids |= run_ids.intersection(entry.run_ids)
        # A later study adopts format 1 runs under new ids, which cannot be traced in advance.
        fingerprint = entry.study.conditions.dataset.fingerprint
        for other in selected:
            has_equal_data = other.study.conditions.dataset.fingerprint == fingerprint
            if other.format1_results and has_equal_data and not _is_finished(store, entry):
                used_ids.update(other.run_ids)
        for run_id in used_ids:
            for path in _get_paths(store, run_id):
                yield path, f"used by study {entry.label}"


def _iterate_fine_tuning_sources(
    store: Store, entries: Sequence[StudyEntry], selected: Sequence[StudyEntry]
) -> Iterator[tuple[str, str]]:
    """Yield the id of each run whose weights a study reads when it is repeated, with the reason."""
    referenced = {e.study.conditions.weights for e in entries if not e.study.predates_format3}
    run_ids = {run_id for entry in entries for run_id in entry.run_ids}
    for entry in entries:
        study = entry.study
        if not study.conditions.weights:
            continue
        named_ids = [run_id for run_id in run_ids if run_id in study.command]
        yield from ((run_id, f"used by study {entry.label}") for run_id in named_ids)
        # Earlier formats wrote no reference, so any run of the same model may be the source.
        if not (named_ids or study.conditions.weights in referenced):
            reason = f"study {entry.label} may fine-tune from it: repeat that study to find out"
            for other in selected:
                if _may_be_source(other.study.conditions, study.conditions):
                    yield from ((run_id, reason) for run_id in other.run_ids)
    for run_id in {run_id for entry in selected for run_id in entry.run_ids}:
        for path in list_references(store.get_run_directory(run_id)):
            yield run_id, f"a study fine-tunes from it; if that study is obsolete, delete {path}"


def _may_be_source(source: Conditions, target: Conditions) -> bool:
    """Return True if `source` has the architecture of `target`, and other initial weights."""
    return source.weights != target.weights and (
        source.model.name == target.model.name
        or source.model.hidden_layers == target.model.hidden_layers
    )


def _iterate_pending_uses(store: Store, entry: StudyEntry) -> Iterator[tuple[Path, str]]:
    """Yield each checkpoint that the study of `entry` is writing or may still need."""
    locked_ids = [
        run_id
        for run_id in entry.run_ids
        if store.get_run_directory(run_id).is_dir() and store.is_locked(run_id)
    ]
    if not _is_finished(store, entry):
        key = entry.study.conditions.evaluation_config.key
        for run_id in entry.run_ids:
            weights_path, resume_path = _get_paths(store, run_id)
            record = store.read(run_id) if weights_path.exists() else None
            if not (record and key in record.measurements):  # such as a search's best trial
                yield weights_path, f"unfinished study {entry.label} may need to evaluate the run"
            if locked_ids:
                yield resume_path, f"study {entry.label} is running"
    for run_id in locked_ids:
        for path in _get_paths(store, run_id):
            yield path, "the run is in training"


def _is_finished(store: Store, entry: StudyEntry) -> bool:
    """Return True if every trial has a record, and every planned seed is reported."""
    if entry.format1_results:
        return True
    if not all((store.get_run_directory(i) / RECORD_FILENAME).exists() for i in entry.run_ids):
        return False
    reported_seeds = {result.trial.seed for result in entry.read_results(store) if result.is_final}
    return entry.study.planned_seeds <= reported_seeds


def _get_paths(store: Store, run_id: str) -> tuple[Path, Path]:
    directory = store.get_run_directory(run_id)
    return directory / WEIGHTS_FILENAME, directory / RESUME_FILENAME
