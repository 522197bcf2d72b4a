"""Compatibility with the store and run ids of commit 033cb05 (see tests/stored/README.md)."""

import hashlib
import json
import re
import shutil
from functools import reduce
from operator import getitem
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from support import PINNED, ROOT, make_setup, run_tiny_study, save_newsgroups

from hcl_bench import load_run
from hcl_bench.errors import UserError
from hcl_bench.files import compute_digest
from hcl_bench.report.building import Report
from hcl_bench.storage import checkpoints
from hcl_bench.storage.serialization import CorruptFileError, omit_keys
from hcl_bench.storage.study_store import read_results
from hcl_bench.study.comparison import Comparison

# The defaults of commit 033cb05. When a default changes, add its previous value here.
RELEASED_RECIPE = (
    "search_scope=shared",
    "decay_after_warm_up=false",
    "decay_biases_and_norms=true",
    "recipes.tuned.epoch_tolerance=1",
    "recipes.paper.schedule=constant",
    "lam_profile=constant",
)

STORED = ROOT / "tests/stored/format2"
RUN_IDS = json.loads((ROOT / "tests/stored/run_ids.json").read_text())
RESUMED = json.loads((STORED / "resumed.json").read_text())
COMMON = (*RELEASED_RECIPE, "epochs=6", "batch_size=16", "workers=1", "threads=1")
MLP = (*COMMON, "model=mlp", "model.widths=[12,10,8]")
DIGITS = (*MLP, "dataset.image_size=8")
RESNET = (*COMMON, "model=resnet18", "model.width=1", "dataset.image_size=8")
TEXT = (*MLP, "dataset=20newsgroups", "dataset.word2vec.dimensions=8")
TABLE = (*MLP, "dataset=custom", "dataset.path=table.csv", "dataset.label_column=label")
ADAMW = ("optimizer=adamw", "lr=0.01")
# study id -> overrides
STUDIES = {
    "e7a232d94ceb6f08": (*DIGITS, "~budget.all.grid", "max_trials=4", "search_epochs=3"),
    "b9c333034472d1ec": (*DIGITS, *PINNED, *ADAMW, "variants=[simultaneous]", "metric=macro_f1"),
    "5ff93fefcc67a6ac": (*TEXT, *PINNED, "variants=[hcl]"),
    "6028f4d62e57b1c4": (*DIGITS, *PINNED, "variants=[baseline]", "lr=1e6", "clip_norm=null"),
    "d07d61ee82e2954c": (*RESNET, *PINNED, "variants=[self_distillation]", "heads.layers=[block6]"),
    "101cfcce1f59ddd9": (*TABLE, *PINNED, "variants=[baseline]"),
}
TABLE_STUDY, TABLE_RUN = "101cfcce1f59ddd9", "0b53d365cd8ac6257b7c"
TUNED_STUDY = "e7a232d94ceb6f08"  # its search had a confirmation stage, which no longer exists
RESUMABLE_RUN = "4376829e266b5a1fce29"


@pytest.fixture
def output_dir():
    shutil.copy(STORED / "table.csv", ".")
    save_newsgroups()
    return Path(shutil.copytree(STORED, "outputs"))


def read_run_files(output_dir):
    paths = output_dir.glob("runs/*/[!.]*")
    return {path.relative_to(output_dir): path.read_bytes() for path in paths}


def get_resume_overrides(run_id):
    return (*DIGITS, *PINNED, *RESUMED[run_id]["overrides"])


def find_table_rows(model, encoded_inputs):
    """Return the rows of table.csv that `model` encodes as `encoded_inputs`."""
    rows = pd.read_csv("table.csv")
    is_equal = np.isclose(encoded_inputs[:, None], model.preprocessing.table.encode(rows)).all(-1)
    assert is_equal.any(axis=1).all()
    return rows.iloc[is_equal.argmax(axis=1)]


def add_unknown_key(path, key):
    """Insert the dotted `key` into the file at `path`, and write a valid checksum."""
    is_json = path.suffix == ".json"
    content = json.loads(path.read_text()) if is_json else torch.load(path)
    *parents, name = (int(part) if part.isdigit() else part for part in key.split("."))
    reduce(getitem, parents, content)[name] = 1
    if is_json:
        content["checksum"] = compute_digest(omit_keys(content, "format", "checksum"))
        path.write_text(json.dumps(content))
    else:
        checkpoints._save_checkpoint(path, content)


def test_report_matches_stored_csv_files(output_dir):
    Report(list(read_results(output_dir))).write(Path("report"))
    for name in ("runs", "table", "gdv", "table2"):
        expected = pd.read_csv(STORED / f"report/{name}.csv")
        # That advice now allows for the stricter significance level of a second look.
        expected = expected.drop(columns="seeds_needed", errors="ignore")
        actual = pd.read_csv(f"report/{name}.csv")[list(expected)]
        pd.testing.assert_frame_equal(actual, expected, obj=name)


@pytest.mark.slow
def test_final_runs_reproduce_stored_predictions(output_dir):
    run_ids = set()
    for study_id, overrides in STUDIES.items():
        dataset = make_setup(*overrides).workload.dataset
        for result in filter(lambda r: r.measurement, read_results(output_dir, study_id)):
            model = load_run(output_dir / "runs" / result.run.id)
            inputs = dataset.test.inputs
            if study_id == TABLE_STUDY:
                inputs = find_table_rows(model, inputs)
            expected = np.array(dataset.class_names)[result.get_classes()[1]]
            assert model.predict(inputs) == expected.tolist()
            if result.run.branch:
                (level,) = dataset.levels
                expected = np.array(level.groups)[result.get_classes(coarse=True)[1]]
                assert model.predict_coarse(inputs) == expected.tolist()
            run_ids.add(result.run.id)
    assert run_ids == {path.parent.name for path in STORED.glob("runs/*/weights.pt")}


def test_search_reuses_stored_trials_and_typed_choices_reuse_final_runs(
    output_dir, forbid_training
):
    stored = list(read_results(STORED, TUNED_STUDY))
    forbid_training()
    trials = run_tiny_study(*STUDIES[TUNED_STUDY], "variants=[baseline]", "search_only=true")
    assert [result.record for result in trials] == [result.record for result in stored[:4]]
    finals = [result for result in stored if result.is_final]
    choices = {f"+variant.{r.variant}.{k}={v}" for r in finals for k, v in r.trial.point.items()}
    results = run_tiny_study(*STUDIES[TUNED_STUDY], *sorted(choices))
    assert {r.run.id: r.record for r in results} == {r.run.id: r.record for r in finals}


@pytest.mark.parametrize("study_id", [key for key in STUDIES if key != TUNED_STUDY])
def test_same_command_reuses_all_runs(study_id, output_dir, forbid_training):
    expected = {result.run.id: result.record for result in read_results(STORED, study_id)}
    forbid_training()
    results = run_tiny_study(*STUDIES[study_id])
    assert {result.run.id: result.record for result in results} == expected != {}
    assert read_run_files(output_dir) == read_run_files(STORED)


@pytest.mark.parametrize(("run_id", "saved_epochs"), list(zip(RESUMED, (3, 7), strict=True)))
def test_checkpoint_resumes_to_stored_history(run_id, saved_epochs, output_dir, monkeypatch):
    epoch_counts, save_checkpoint = [], checkpoints.save_resume_checkpoint

    def count_and_save(run_directory, checkpoint):
        epoch_counts.append(len(checkpoint.state.history))
        save_checkpoint(run_directory, checkpoint)

    monkeypatch.setattr(checkpoints, "save_resume_checkpoint", count_and_save)
    (result,) = run_tiny_study(*get_resume_overrides(run_id))
    expected = RESUMED[run_id]["train_loss"]
    assert result.run.id == run_id
    assert epoch_counts == list(range(saved_epochs + 1, len(expected) + 1))  # a restart begins at 1
    history = result.record.history + result.record.closing_history
    for epoch, losses in zip(history, expected, strict=True):
        assert epoch.train_loss == pytest.approx(losses, rel=1e-4)  # rounding differs among CPUs


@pytest.mark.parametrize("case", RUN_IDS)
def test_run_id_and_state_dict_keys_are_unchanged(case):
    if "model=timm" in case:
        pytest.importorskip("timm")
    overrides = (*case.split(), "precision=float32", "dataset.image_size=null", "train_size=null")
    if "model=hinton" in case:
        overrides += ("~recipes.paper.model",)
    setup = make_setup(*RELEASED_RECIPE, *PINNED, *overrides)
    (task,) = Comparison(setup).make_plan().tasks
    keys = " ".join(setup.workload.build_network(task.config, 0).state_dict())
    digest = hashlib.sha256(keys.encode()).hexdigest()[:12]
    assert {"run_id": task.run.id, "state_dict_keys": digest} == RUN_IDS[case]


@pytest.mark.parametrize(
    ("file", "key"),
    [
        (f"runs/{TABLE_RUN}/record.json", "surplus"),
        (f"runs/{TABLE_RUN}/record.json", "run.recipe.surplus"),
        (f"runs/{TABLE_RUN}/record.json", "history.2.surplus"),
        (f"runs/{TABLE_RUN}/weights.pt", "surplus"),
        (f"runs/{TABLE_RUN}/weights.pt", "table.surplus"),
        (f"runs/{RESUMABLE_RUN}/resume.pt", "surplus"),
        (f"runs/{RESUMABLE_RUN}/resume.pt", "state.surplus"),
        (f"runs/{RESUMABLE_RUN}/resume.pt", "state.main.history.0.surplus"),
    ],
)
def test_unknown_key_in_run_is_rejected_without_overwriting(file, key, output_dir, forbid_training):
    add_unknown_key(output_dir / file, key)
    expected_files = read_run_files(output_dir)
    # A new gdv_samples requires another evaluation, which loads weights.pt.
    overrides = (*STUDIES[TABLE_STUDY], "gdv_samples=50")
    if RESUMABLE_RUN in file:
        overrides = get_resume_overrides(RESUMABLE_RUN)
    forbid_training()
    with pytest.raises(UserError, match=f"{re.escape(file)} has unknown key .*surplus") as error:
        run_tiny_study(*overrides)
    assert not isinstance(error.value, CorruptFileError)
    assert read_run_files(output_dir) == expected_files


@pytest.mark.parametrize("key", ["surplus", "conditions.dataset.surplus", "variants.0.surplus"])
def test_unknown_key_in_study_is_rejected(key, output_dir):
    add_unknown_key(output_dir / f"studies/{TABLE_STUDY}.json", key)
    with pytest.raises(UserError, match=re.escape(f"{TABLE_STUDY}.json has unknown key {key}:")):
        list(read_results(output_dir))
