"""Choosing the revision of a model or method: the `source` in the ids of its runs.

Code has the revision of a stored record if its hash is equal and its behavior is equal up to
rounding. The first behavior of some code has the code's hash as its revision, which is None for
built-in code. Any other behavior gets a new revision, so that it reuses no earlier run.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from pathlib import Path

from filelock import FileLock

from hcl_bench.code_hashing import CodeHashes, get_target_name
from hcl_bench.console import log_message
from hcl_bench.errors import UserError, format_list
from hcl_bench.execution.workload import CPU, Workload
from hcl_bench.files import compute_digest
from hcl_bench.heads.tracing import Trace
from hcl_bench.storage.behavior_store import Behavior, BehaviorRecord, BehaviorStore
from hcl_bench.storage.run import ModelSpec
from hcl_bench.storage.serialization import serialize
from hcl_bench.storage.study_store import read_studies
from hcl_bench.study.behavior import probe_method, probe_model
from hcl_bench.study.stored_predictions import contradicts_stored_predictions
from hcl_bench.study.variants import ResolvedVariant, hash_method
from hcl_bench.training.generators import RunGenerators

RELATIVE_TOLERANCE = 5e-5
# Both signs of each size, so that a ReLU input within rounding of zero changes sign in a repeat.
PERTURBATIONS = (2e-6, -2e-6, 5e-6, -5e-6)
NOISE_FACTOR = 8

Probe = Callable[[Trace, float], Behavior]  # from a traced backbone and a perturbation


def resolve_revisions(
    workload: Workload,
    trace: Trace,
    model_code: CodeHashes | None,
    variants: dict[str, ResolvedVariant],
) -> tuple[str | None, dict[str, ResolvedVariant]]:
    """Return the model's revision, and `variants` with their methods' revisions as `code_hash`."""
    # Hashed first, because a probe can change the globals of the user's modules.
    method_codes = {name: hash_method(variant.method) for name, variant in variants.items()}
    resolve, model_key = partial(_resolve_revision, workload, trace), compute_model_key(workload)
    model_label = f"model {workload.settings.model.name}"
    is_contradicted = partial(contradicts_stored_predictions, workload)
    model_revision = resolve(
        model_label, model_key, model_code, partial(probe_model, workload), is_contradicted
    )
    revised_variants = {}
    for name, variant in variants.items():
        key = compute_digest([model_key, model_revision, get_target_name(variant.method)])
        label, probe = f"method {variant.method.__name__}", partial(probe_method, variant)
        revision = resolve(label, key, method_codes[name], probe)
        revised_variants[name] = replace(variant, code_hash=revision)
    return model_revision, revised_variants


def compute_model_key(workload: Workload) -> str:
    """Hash the inputs of the model's probe. Runs with equal ids always have equal keys."""
    model, dataset = workload.settings.model, workload.dataset
    spec = ModelSpec(target=get_target_name(model._target_), arguments=model.arguments)
    inputs = dataset.input_shape or [
        dataset.compute_training_fingerprint(()),
        serialize(dataset.spec),
    ]
    return compute_digest([serialize(spec), inputs, len(dataset.class_names)])


def _resolve_revision(
    workload: Workload,
    trace: Trace,
    label: str,
    key: str,
    hashes: CodeHashes | None,
    probe: Probe,
    is_contradicted: Callable[[str | None], bool] = lambda source: False,
) -> str | None:
    """Return the revision of the code that `probe` runs, and store its behavior if it is new.

    `is_contradicted` checks the code against the runs of a revision that has no record.
    """
    settings, code = workload.settings, hashes.normalized if hashes else None
    store, behavior = BehaviorStore(settings.output_dir, key), probe(trace, 0.0)
    with nullcontext() if settings.dry_run else _create_lock(store.directory):
        records, corrupt_paths = store.read_records()
        candidates = [record for record in records if record.code == code]
        matches = _find_matching_records(behavior, candidates, _repeat_probe(workload, probe))
        source = matches[0].source if matches else _get_initial_source(hashes, store.output_dir)
        record = BehaviorRecord(source=source, code=code, behavior=behavior)
        if not matches:
            corrupt_paths.discard(store.get_path(record))  # its name proves that it was `record`
            reason = _describe_change(behavior, code, records, corrupt_paths)
            is_taken = bool(corrupt_paths) or any(other.source == source for other in records)
            if not is_taken and is_contradicted(source):
                is_taken, reason = True, "it no longer reproduces their stored predictions"
            if is_taken:
                record = replace(record, source=compute_digest([code, behavior]))
            if is_taken or (records and code and source == code):  # else no run is superseded
                _log_retraining(store.directory.absolute(), record.source, label, reason)
        is_new = not matches or behavior.keys() - {name for r in matches for name in r.behavior}
        if is_new and not settings.dry_run:
            store.write(record)
    return record.source


def _create_lock(directory: Path) -> AbstractContextManager[object]:
    """Return the lock that makes concurrent jobs agree on one revision."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"cannot write {directory} in output_dir: {error.strerror}") from error
    return FileLock(directory / ".lock")


def _get_initial_source(hashes: CodeHashes | None, output_dir: Path) -> str | None:
    """Return the normalized hash, unless runs without a probe are stored under the exact hash."""
    if hashes is None:
        return None
    for study in read_studies(output_dir):
        method_sources = [variant.definition.get("source") for variant in study.variants]
        if hashes.exact in (study.conditions.model.source, *method_sources):
            return hashes.exact
    return hashes.normalized


def _repeat_probe(workload: Workload, probe: Probe) -> Iterator[Behavior]:
    """Probe new backbones with perturbed weights, to sample rounding and any nondeterminism."""
    for perturbation in PERTURBATIONS:
        with RunGenerators(CPU, 0).activate():
            trace = workload.trace_backbone(workload.build_backbone())
        yield probe(trace, perturbation)


def _find_matching_records(
    behavior: Behavior, records: list[BehaviorRecord], repeats: Iterator[Behavior]
) -> list[BehaviorRecord]:
    """Return the records of the revision that `behavior` matches, or an empty list.

    All records of a revision must match, because merged stores can disagree on it. `repeats`
    widen the tolerances, and are computed only while nothing matches.
    """
    sources = dict.fromkeys(record.source for record in records)
    revisions = [[record for record in records if record.source == source] for source in sources]
    tolerances = _get_rounding_tolerances(behavior)
    for repeat in chain([behavior], repeats) if records else ():
        for name in behavior.keys() & repeat.keys():
            if len(behavior[name]) == len(repeat[name]):
                noise = math.dist(behavior[name], repeat[name])
                tolerances[name] = max(tolerances[name], NOISE_FACTOR * noise)
        matches = [
            revision
            for revision in revisions
            if not any(_list_differences(behavior, r.behavior, tolerances) for r in revision)
        ]
        if matches:  # prefer the revision that has been probed on the same axes
            return max(
                matches, key=lambda rs: sum(any(n in r.behavior for r in rs) for n in behavior)
            )
    return []


def _get_rounding_tolerances(behavior: Behavior) -> dict[str, float]:
    return {name: RELATIVE_TOLERANCE * math.hypot(*values) for name, values in behavior.items()}


def _list_differences(
    behavior: Behavior, stored: Behavior, tolerances: dict[str, float]
) -> list[str]:
    return [
        name
        for name, values in behavior.items()
        if name in stored
        and (len(values) != len(stored[name]) or math.dist(values, stored[name]) > tolerances[name])
    ]


def _describe_change(
    behavior: Behavior, code: str | None, records: list[BehaviorRecord], corrupt_paths: set[Path]
) -> str:
    if corrupt_paths:
        return f"{min(corrupt_paths)} is corrupt"
    if not (records := [record for record in records if record.code == code]):
        return "its code, or a value that the code reads, has changed"
    tolerances = _get_rounding_tolerances(behavior)
    differences = [_list_differences(behavior, record.behavior, tolerances) for record in records]
    names = dict.fromkeys(
        name.partition("/")[0] for name in min(filter(None, differences), key=len)
    )
    return f"its behavior on a fixed batch has changed ({format_list(names)})"


@cache  # a dry run stores nothing, and sets up several studies to suggest cheaper commands
def _log_retraining(directory: Path, source: str | None, label: str, reason: str) -> None:
    log_message(f"Retraining {label} as source={source}, and keeping earlier runs: {reason}")
