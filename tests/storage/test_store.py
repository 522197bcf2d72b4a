import errno
import json
import os
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from support import (
    PINNED,
    are_tensors_equal,
    build_network,
    get_run_directory,
    load_stored_weights,
    make_setup,
    run_interrupted_study,
    run_tiny_study,
)

from hcl_bench import load_run
from hcl_bench.errors import UserError
from hcl_bench.evaluation.measurement import pack_classes, unpack_classes
from hcl_bench.storage import checkpoints
from hcl_bench.storage.study_store import read_results
from hcl_bench.training.predictions import predict_split
from hcl_bench.training.train_step import TrainStep

SINGLE_RUN = (*PINNED, "model=mlp", "variants=[hcl]", "workers=1")


@cache
def train_reference_run(*overrides):
    """Return the record and the weights of a run without interruption."""
    (result,) = run_tiny_study(*overrides, "output_dir=reference")
    return result.record, load_stored_weights(result, "reference")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("saves", [1, 3, 4, 5])  # main phase, its last epoch, closing phase
@pytest.mark.slow
def test_resumed_run_is_bitwise_equal_to_uninterrupted_run(saves, device, monkeypatch, capsys):
    overrides = (
        *PINNED,
        "model=hinton",
        "model.dropout=true",
        "dataset.image_size=8",
        "augment=true",
    )
    overrides += ("variants=[simultaneous]", "epochs=3", "closing_epochs=2", "batch_size=32")
    overrides += (f"device={device}", "deterministic=true")
    expected, expected_weights = train_reference_run(*overrides)
    checkpoint = run_interrupted_study(monkeypatch, saves, *overrides)
    (resumed,) = run_tiny_study(*overrides)
    assert f"after epoch {saves}" in capsys.readouterr().out
    assert resumed.record.history == expected.history
    assert resumed.record.closing_history == expected.closing_history
    assert are_tensors_equal(load_stored_weights(resumed), expected_weights)
    assert not checkpoint.exists()


def test_early_stopping_state_survives_resume(monkeypatch):
    overrides = (*SINGLE_RUN, "lr=0.1", "epochs=99", "patience=3", "schedule=constant")
    (uninterrupted,) = run_tiny_study(*overrides, "output_dir=uninterrupted")
    run_interrupted_study(monkeypatch, len(uninterrupted.record.history) - 1, *overrides)
    assert run_tiny_study(*overrides)[0].record.history == uninterrupted.record.history


def test_finished_runs_are_reused(forbid_training):
    first = run_tiny_study("model=mlp", "workers=1")
    forbid_training()
    assert [result.record for result in run_tiny_study("model=mlp", "workers=1")] == [
        result.record for result in first
    ]


def test_changed_evaluation_uses_stored_weights(forbid_training):
    change = ("test_size=60", "probe_samples=50", "gdv_samples=40", "budget.name=other")
    (first,), (fresh,) = (
        run_tiny_study(*SINGLE_RUN),
        run_tiny_study(*SINGLE_RUN, *change, "output_dir=fresh"),
    )
    forbid_training()
    (reevaluated,) = run_tiny_study(*SINGLE_RUN, *change)
    assert reevaluated.run.id == first.run.id
    assert reevaluated.measured == fresh.measured != first.measured
    stored = [result.measured for result in read_results(Path("outputs"))]
    assert stored in (
        [first.measured, reevaluated.measured],
        [reevaluated.measured, first.measured],
    )


def test_run_without_weights_is_retrained_for_evaluation():
    (searched,) = run_tiny_study(*SINGLE_RUN, "search_only=true", "search_seed=0", "seeds=[1]")
    (reported,) = run_tiny_study(*SINGLE_RUN)
    assert (reported.run.id, reported.record.history) == (searched.run.id, searched.record.history)
    assert reported.get_accuracy() > 0
    assert {r.measurement is None for r in read_results(Path("outputs")) if not r.is_final} == {
        True
    }


def test_record_stores_test_predictions():
    (result,) = run_tiny_study(*SINGLE_RUN)
    logits = load_run(get_run_directory(result)).logits(make_setup().workload.dataset.test.inputs)
    assert (
        unpack_classes(result.measured.predictions["output"]).tolist() == logits.argmax(1).tolist()
    )
    classes = np.random.default_rng(0).integers(10, size=10_000)
    assert len(pack_classes(classes)) < 8000
    assert unpack_classes(pack_classes(classes * 9999)).tolist() == (classes * 9999).tolist()


def test_modified_record_fails_checksum(capsys):
    (result,) = run_tiny_study(*SINGLE_RUN)
    path, accuracy = get_run_directory(result) / "record.json", result.get_accuracy()
    path.write_text(path.read_text().replace(f'"output": {accuracy}', f'"output": {accuracy + 1}'))
    assert run_tiny_study(*SINGLE_RUN)[0].get_accuracy() == accuracy
    assert "record.json is corrupt" in capsys.readouterr().out


def test_interrupted_run_serves_as_initial_weights(monkeypatch):
    run_directory = run_interrupted_study(monkeypatch, 1, *SINGLE_RUN).parent
    (one_epoch,) = checkpoints.load_resume_checkpoint(run_directory).state.main.history
    setup = make_setup(*SINGLE_RUN, f"weights={run_directory}")
    predictions = predict_split(
        build_network(setup, "hcl", seed=5), setup.workload.get_splits().validation, 128
    )
    assert predictions.loss["output"] == pytest.approx(one_epoch.val_loss["output"])
    assert set(setup.workload.initial_weights.trained_on) == set(
        setup.workload.dataset.train.digests.flat
    )


def test_corrupt_checkpoint_restarts_run(monkeypatch, capsys):
    (uninterrupted,) = run_tiny_study(*SINGLE_RUN, "output_dir=uninterrupted")
    checkpoint = run_interrupted_study(monkeypatch, 1, *SINGLE_RUN)
    content = bytearray(checkpoint.read_bytes())
    content[len(content) // 2] ^= 1
    checkpoint.write_bytes(content)
    assert run_tiny_study(*SINGLE_RUN)[0].record.history == uninterrupted.record.history
    assert "resume.pt is missing or corrupt" in capsys.readouterr().out


@pytest.mark.parametrize("content", ["", '{"format": 1', "[]", '{"format": 1, "run": {}}'])
def test_run_with_corrupt_record_is_retrained(content, capsys):
    (result,) = run_tiny_study(*SINGLE_RUN)
    (get_run_directory(result) / "record.json").write_text(content)
    assert run_tiny_study(*SINGLE_RUN)[0].record.history == result.record.history
    assert "record.json is corrupt" in capsys.readouterr().out


def test_newer_format_is_rejected_without_overwriting():
    path = get_run_directory(run_tiny_study(*SINGLE_RUN)[0]) / "record.json"
    path.write_text(newer := json.dumps({"format": 99}))
    with pytest.raises(UserError, match="newer hcl_bench"):
        run_tiny_study(*SINGLE_RUN)
    assert path.read_text() == newer


def test_full_disk_is_reported_and_preserves_checkpoint(monkeypatch):
    checkpoint = run_interrupted_study(monkeypatch, 1, *SINGLE_RUN)
    before = checkpoint.read_bytes()

    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(UserError, match=r"cannot write .*: No space left"):
        run_tiny_study(*SINGLE_RUN)
    assert checkpoint.read_bytes() == before
    assert not list(Path().rglob("*.partial"))


def test_crash_is_recorded_and_retried(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(TrainStep, "__init__", lambda *args, **kwargs: 1 / 0)
        (failed,) = run_tiny_study(*SINGLE_RUN)
    assert (failed.record.status, "ZeroDivisionError" in failed.record.error) == ("failed", True)
    assert run_tiny_study(*SINGLE_RUN)[0].record.status == "done"


def test_tensorboard_logs_validation_loss():
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    (result,) = run_tiny_study(*SINGLE_RUN, "tensorboard=true")
    log = events.EventAccumulator(str(next(Path("outputs/tensorboard").iterdir()))).Reload()
    expected = [epoch.val_loss["dense1"] for epoch in result.record.history]
    assert [event.value for event in log.Scalars("val_loss/dense1")] == pytest.approx(expected)
