"""Conversion of format 1 files as they are read. The files are never rewritten."""

import io
import zipfile
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from hcl_bench.files import compute_digest
from hcl_bench.settings.points import Point, freeze_value
from hcl_bench.settings.registry import BASELINE, HCL, HIERARCHICAL
from hcl_bench.storage.record import Record
from hcl_bench.storage.results import Result
from hcl_bench.storage.run import Run
from hcl_bench.storage.serialization import Document, deserialize, omit_keys
from hcl_bench.storage.study_record import Conditions, Study, Trial, VariantRecord, describe_heads

FORMAT1_ID_LENGTH = 16  # later ids are longer
RECIPE_KEYS = ("patience", "schedule", "batch_size", "momentum", "weight_decay", "augment")


def list_format1_ids(output_dir: Path) -> list[str]:
    return sorted(path.name for path in output_dir.glob(f"runs/{'?' * FORMAT1_ID_LENGTH}"))


def index_format1_records(records: Iterable[Record | None]) -> dict[str, Record]:
    """Map `compute_lookup_id` to the completed record, preferring one that has weights."""
    completed = [record for record in records if record and record.is_done]
    index: dict[str, Record] = {}
    for record in sorted(completed, key=lambda record: not record.measurements):
        index.setdefault(compute_lookup_id(record.run, record.run.data.fingerprint), record)
    return index


def compute_lookup_id(run: Run, fingerprint: str) -> str:
    """Return an id that is equal for the same training in either format.

    `fingerprint` covers all splits, as format 1's did.
    """
    return replace(run, data=replace(run.data, fingerprint=fingerprint), format1_id=None).id


def is_valid_format1_checkpoint(data: bytes) -> bool:
    """Return True for a zip file without a comment whose members pass their checksums."""
    try:
        return data[-22:-18] == b"PK\x05\x06" and not zipfile.ZipFile(io.BytesIO(data)).testzip()
    except Exception:  # a corrupt central directory raises many exception types
        return False


def migrate_weights(version: int, content: Document) -> Document:
    return omit_keys(content, "heads") if version == 1 else content


def migrate_resume_checkpoint(version: int, content: Document) -> Document:
    """Keep only the best weights of a format 1 checkpoint, which does not identify its run."""
    if version == 1:
        return {"state": {"main": {"best_weights": content["state"]["best_weights"]}}}
    return content


def migrate_record(document: Document) -> Record:
    key = _migrate_conditions(document["run"]["protocol"]).evaluation_config.key
    content = omit_keys(document, "format", "judged_output", "measures") | {
        "run": _migrate_run(document["run"]),
        "monitored_output": document["judged_output"],
        "measurements": {key: document["measures"]} if document["measures"] else {},
    }
    for phase, name in enumerate(("history", "closing_history")):
        epochs = [epoch for epoch in document["history"] if epoch["phase"] == phase]
        content[name] = [omit_keys(epoch, "phase") for epoch in epochs]
    return deserialize(Record, content)


def migrate_result(document: Document) -> Result:
    """Wrap a record in a single-run study, as format 1 stored no studies. Reports merge these."""
    record, old_run = migrate_record(document), document["run"]
    run, design = record.run, old_run["design"]
    point = Point(
        {name: freeze_value(old_run[name]) for name in ("lr", "lam") if old_run[name] is not None}
    )
    definition = describe_heads(run.heads)
    if run.heads and "lam" not in point:
        definition.update(alpha=run.heads[0].later_gradient_scale, l2=design["heads"][0]["l2"])
    definition["closing_epochs"] = design["closing_epochs"]
    trial = Trial(old_run["stage"], point, run.seed, run.id)
    variant_record = VariantRecord(
        name=old_run["variant"],
        definition=definition,
        axes={name: (value,) for name, value in point.items()},
        trials=[trial],
        choice=point if trial.stage == "final" else None,
    )
    study = Study(
        id=run.id,
        conditions=_migrate_conditions(old_run["protocol"]),
        variants=[variant_record],
        command=record.provenance.command,
        started=record.provenance.finished,
    )
    return Result(study, variant_record, trial, record)


def _migrate_conditions(protocol: Document) -> Conditions:
    recipe = _select_keys(protocol, "epochs", *RECIPE_KEYS)
    return deserialize(Conditions, omit_keys(protocol, *recipe) | {"recipe": recipe})


def _migrate_run(old_run: Document) -> Document:
    protocol, is_search = old_run["protocol"], old_run["stage"] == "search"
    heads = old_run["design"]["heads"]
    method: Document = {"target": BASELINE}
    if heads and old_run["lam"] is None:  # coarse branches
        total = sum(head["yields"] for head in heads if head["layer"] == heads[0]["layer"])
        alpha = round(1.0 - total, 12)
        heads = [
            head | {"own_gradient_scale": head["share"], "later_gradient_scale": alpha}
            for head in heads
        ]
        method = _build_method_spec(HIERARCHICAL, alpha=(alpha, 0.5), l2=(heads[0]["l2"], 0))
    elif heads:
        method = _build_method_spec(HCL, lam=(freeze_value(old_run["lam"]), 1))
    return {
        "data": _select_keys(
            protocol["dataset"], "fingerprint", "input_shape", "word2vec", "strip"
        ),
        "model": _select_keys(protocol["model"], "target", "arguments", "source"),
        "initial_weights": protocol["weights"],
        "method": method,
        "heads": [omit_keys(head, "weight", "share", "yields", "l2") for head in heads],
        "recipe": {
            **_select_keys(protocol, *RECIPE_KEYS),
            "lr": old_run["lr"],
            "epochs": protocol["search_epochs" if is_search else "epochs"],
            "closing_epochs": 0 if is_search else old_run["design"]["closing_epochs"],
        },
        "seed": old_run["seed"],
        "arithmetic": _migrate_numerics(protocol),
        "results_version": protocol["results_version"],
        "format1_id": compute_digest(old_run),
    }


def _build_method_spec(target: str, **values_and_defaults: tuple[Any, Any]) -> Document:
    hyperparameters = {
        name: value for name, (value, default) in values_and_defaults.items() if value != default
    }
    return {"target": target, "hyperparameters": hyperparameters}


def _migrate_numerics(protocol: Document) -> Document:
    fast_paths, is_cpu = protocol["model"]["fast_paths"], protocol["device"] == "cpu"
    return {
        **_select_keys(protocol, "device", "precision", "deterministic", "compile"),
        "channels_last": "channels_last" in fast_paths,
        "winograd": "winograd" in fast_paths and is_cpu and protocol["precision"] == "float32",
        "cuda_graph": "cuda_graph" in fast_paths and not is_cpu,
    }


def _select_keys(document: Document, *keys: str) -> Document:
    return {key: value for key, value in document.items() if key in keys}
