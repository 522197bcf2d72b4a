"""Compatibility with a format 1 store (see tests/stored/README.md)."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from support import (
    FORMAT1_RECIPE,
    PINNED,
    ROOT,
    are_tensors_equal,
    build_network,
    make_setup,
    run_tiny_study,
    save_newsgroups,
)

from hcl_bench import load_run
from hcl_bench.report.building import Report
from hcl_bench.storage.study_store import read_results

STORED = ROOT / "tests/stored/format1"
MODEL = (*FORMAT1_RECIPE, "model=mlp", "model.widths=[12,10,8]", "epochs=6", "batch_size=16")
MODEL += ("workers=1",)  # forbid_training patches this process only
DIGITS = (*MODEL, "dataset.image_size=8")
TEXT = (*MODEL, "dataset=20newsgroups", "dataset.word2vec.dimensions=8")
RUNS = pd.read_csv(STORED / "report/runs.csv")
FINALS = RUNS.dropna(subset="test_acc")
INTERRUPTED_RUN = Path("outputs/runs/e6e90039a6269680")


@pytest.fixture(autouse=True)
def format1_store(isolated):
    """Copy the store, and assert after the test that none of its files has changed."""
    shutil.copytree(STORED, "outputs")
    save_newsgroups()
    yield
    for path in STORED.rglob("*.*"):
        assert Path("outputs", path.relative_to(STORED)).read_bytes() == path.read_bytes()


def test_report_matches_stored_csv_files():
    Report(read_results(Path("outputs"))).write(Path("report"))
    for name in ("runs", "table", "gdv"):
        expected = pd.read_csv(STORED / f"report/{name}.csv")
        actual = pd.read_csv(f"report/{name}.csv")[list(expected)]
        pd.testing.assert_frame_equal(actual, expected, obj=name)


@pytest.mark.parametrize("row", list(FINALS.itertuples()), ids=FINALS["run"])
def test_run_loads_with_its_format1_id(row):
    model = load_run(f"outputs/runs/{row.run}")
    dataset = make_setup(*(DIGITS if row.dataset == "digits" else TEXT)).workload.dataset
    names = np.array(dataset.class_names)[dataset.test.labels]
    assert model.record.run.id == row.run
    assert 100 * np.mean(model.predict(dataset.test.inputs) == names) == pytest.approx(row.test_acc)
    if row.variant == "simultaneous":
        (level,) = dataset.levels
        groups = np.array(level.groups)[np.array(level.parents)[dataset.test.labels]]
        accuracy = 100 * np.mean(model.predict_coarse(dataset.test.inputs) == groups)
        assert accuracy == pytest.approx(row.hidden_test_acc)


@pytest.mark.parametrize(
    ("overrides", "query"),
    [
        (
            (*DIGITS, "grid.lr=[0.01,0.03]", "search_scope=shared"),
            "dataset == 'digits' and variant != 'simultaneous'",
        ),
        ((*DIGITS, "lr=0.03", "variants=[simultaneous]"), "variant == 'simultaneous'"),
        ((*TEXT, *PINNED, "variants=[hcl]"), "dataset == '20newsgroups'"),
    ],
)
def test_equal_training_is_reused(overrides, query, forbid_training):
    forbid_training()
    results = run_tiny_study(*overrides, "budget.name=renamed", "gdv_samples=50")
    expected = RUNS.query(f"{query} and status == 'done'")
    assert sorted(r.record.val_acc for r in results) == sorted(expected["val_acc"])
    finals = [result for result in results if result.is_final]
    assert all(result.measured.predictions for result in finals)
    if "variants=[hcl]" not in overrides:  # Word2Vec rounds differently on another CPU
        assert sorted(r.get_accuracy() for r in finals) == sorted(expected["test_acc"].dropna())


@pytest.mark.parametrize("change", ["lam=1", "momentum=0.8", "heads.kind=pooled", "train_size=220"])
def test_different_training_is_not_reused(change, forbid_training):
    overrides = (*DIGITS, *PINNED, "variants=[hcl]")
    forbid_training()
    assert run_tiny_study(*overrides)[0].record.is_done
    with pytest.raises(pytest.fail.Exception, match="training started"):
        run_tiny_study(*overrides, change)


@pytest.mark.parametrize("is_finished", [True, False])
def test_run_serves_as_initial_weights(is_finished):
    if is_finished:
        run_directory = Path("outputs/runs", FINALS["run"].iloc[-1])
        stored = torch.load(run_directory / "weights.pt")["network"]
    else:
        run_directory, stored = (
            INTERRUPTED_RUN,
            torch.load(INTERRUPTED_RUN / "resume.pt")["state"]["best_weights"],
        )
    initial_weights = build_network(
        make_setup(*DIGITS, f"weights={run_directory}"), "baseline"
    ).state_dict()
    assert are_tensors_equal(initial_weights, stored)


def test_same_command_preserves_interrupted_run():
    (result,) = run_tiny_study(*DIGITS, *PINNED, "seeds=[7]", "variants=[hcl]")
    assert result.record.is_done
    assert (INTERRUPTED_RUN / "resume.pt").exists()
