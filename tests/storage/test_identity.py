"""Each setting either changes a run's id, or is shown not to change its training."""

import hashlib
import shutil
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from support import (
    PINNED,
    are_tensors_equal,
    get_run_ids,
    load_stored_weights,
    make_setup,
    run_tiny_study,
    save_newsgroups,
)

from hcl_bench.heads.head import Head
from hcl_bench.models.mlp import MLP
from hcl_bench.settings.parsing import iterate_settings
from hcl_bench.settings.schema import Recipe
from hcl_bench.storage.run import MethodSpec, ModelSpec, NumericsConfig, Run, TrainingData
from hcl_bench.study.comparison import Comparison
from hcl_bench.training.hardware import Hardware

BASE = ("model=mlp", "model.widths=[8,8,8]", "variants=[hcl]")
TEXT = "dataset=20newsgroups dataset.word2vec.dimensions=4"
CUSTOM = "dataset=custom dataset.path=own.npz"
TABLE = "dataset=custom dataset.path=own.csv dataset.label_column=y"
SPLIT_TABLE = f"{TABLE} dataset.path=splits.csv dataset.columns=[x]"
IMAGES = f"{TABLE} dataset.path=images.csv dataset.image_size=4"
BRANCH = "variants=[simultaneous]"

# setting -> (overrides under which it applies, changed value or overrides)
ID_CHANGING_SETTINGS = {
    "dataset.name": ("", TEXT),
    "dataset.val_fraction": ("", "0.2"),
    "dataset.split_seed": ("", "1"),
    "dataset.image_size": ("", "8"),
    "dataset.channels": ("", "3"),
    "dataset.hierarchy": (BRANCH, "{a:[0,1,2],b:[3,4,5,6,7,8,9]}"),
    "dataset.word2vec.dimensions": (TEXT, "5"),
    "dataset.word2vec.skip_gram": (TEXT, "false"),
    "dataset.word2vec.window": (TEXT, "2"),
    "dataset.word2vec.min_count": (TEXT, "2"),
    "dataset.word2vec.passes": (TEXT, "2"),
    "dataset.word2vec.fit_on": (TEXT, "all"),
    "dataset.split": (TEXT, "paper"),
    "dataset.strip": (TEXT, "[headers]"),
    "dataset.test_fraction": (CUSTOM, "0.3"),
    "model._target_": ("", "own_model.make"),
    "model.fast_paths": ("", "[channels_last]"),
    "variants": ("", "[baseline]"),
    "variant.NAME._target_": ("", "+variant.hcl._target_=hcl_bench.methods.baseline.Baseline"),
    "variant.NAME.layers": ("", "variant.hcl.layers=[dense1]"),
    "variant.NAME.targets": ("", "variant.hcl.targets=[coarse]"),
    "variant.NAME.kind": ("", "+variant.hcl.kind=pooled"),
    "heads.layers": ("", "[dense1]"),
    "heads.kind": ("", "pooled"),
    "branches.layers": (BRANCH, "[dense2]"),
    "branches.alpha": (BRANCH, "0.3"),
    "branches.l2": (BRANCH, "0"),
    "lr": ("", "0.1"),
    "epochs": ("", "3"),
    "closing_epochs": (BRANCH, "3"),
    "patience": ("", "1"),
    "schedule": ("", "constant"),
    "protocol": ("", "paper"),
    "epoch_tolerance": ("", "0"),
    "optimizer": ("", "adamw"),
    "class_weights": ("", "balanced"),
    "dataset.label_column": (TABLE, "other"),
    "dataset.columns": (TABLE, "[x]"),
    "warm_up": ("", "0.3"),
    "warm_up_steps": ("", "1"),
    "decay_after_warm_up": ("", "false"),
    "search_scope": ("grid.lam=[1,2] lam=null", "shared"),
    "train_size_includes_validation": ("", "false"),
    "clip_norm": ("", "null"),
    "label_smoothing": ("", "0.1"),
    "metric": ("", "macro_f1"),
    "batch_size": ("", "64"),
    "dataset.group_column": (
        f"{SPLIT_TABLE} dataset.split_column=a dataset.group_column=none",
        "subject",
    ),
    "dataset.split_column": (f"{SPLIT_TABLE} dataset.split_column=a", "b"),
    "momentum": ("", "0"),
    "weight_decay": ("", "0.1"),
    "decay_biases_and_norms": ("", "false"),
    "accumulation_steps": ("", "2"),
    "ema_decay": ("", "0.9"),
    "mixup_alpha": ("", "0.2"),
    "batch_transform": ("", "own_model.make"),
    "augment": ("", "true"),
    "weights": ("", "own.pt"),
    "lam": ("", "1"),
    "lam_profile": ("", "rising"),
    "grid.SETTING": ("", "+grid.momentum=[0.5]"),
    "seeds": ("", "[1]"),
    "search_seed": ("search_only=true", "5"),
    "search_epochs": ("search_only=true", "1"),
    "search_only": ("", "true"),
    "train_size": ("", "300"),
    "precision": ("", "bfloat16"),
    "deterministic": ("", "true"),
}
ID_PRESERVING_SETTINGS = {
    "dataset.mirror": ("", "http://127.0.0.1/unused"),
    "dataset.path": (CUSTOM, "moved.npz"),
    "dataset.image_directory": (f"{IMAGES} dataset.image_directory=images", "moved_images"),
    "dataset.max_gb": (CUSTOM, "1"),
    "model.name": ("", "mine"),
    "model.hidden_layers": ("heads.layers=[dense1]", "[dense2]"),
    "budget": ("", "budget.name=mine"),
    "reference": ("", "hcl"),
    "margin": ("", "1"),
    "workers": ("", "2"),
    "stack_trials": ("", "false"),
    "study_name": ("", "pilot"),
    "max_minutes": ("", "9"),
    "job": ("", "1"),
    "max_trials": ("", "2"),
    "variant.NAME.match_compute": ("", "+variant.hcl.match_compute=true"),
    "variant.NAME.control": ("", "+variant.hcl.control=true"),
    "test_size": ("", "50"),
    "gdv_samples": ("", "30"),
    "probe_samples": ("", "0"),
    "data_dir": ("", "elsewhere"),
    "output_dir": ("", "second"),
    "checkpoint_seconds": ("", "99"),
    "tensorboard": ("", "true"),
    "whole_table1": ("", "true"),
    "dry_run": ("", "true"),
}
SEPARATELY_TESTED_SETTINGS = {
    "device",
    "compile",
    "threads",
    "loader_workers",
    "dataset.max_tokens",
    "variant.NAME.ablate_layers",
}


@pytest.fixture(autouse=True)
def input_files(isolated, monkeypatch):
    save_newsgroups()
    Path("own_model.py").write_text("from hcl_bench.models.mlp import MLP as make")
    monkeypatch.syspath_prepend(Path.cwd())
    np.savez("own.npz", x=np.random.default_rng(0).normal(size=(90, 4)), y=np.arange(90) % 3)
    Path("own.csv").write_text(
        "x,y,other\n" + "".join(f"{n / 7},{n % 2},{n % 3}\n" for n in range(60))
    )
    shutil.copy("own.npz", "moved.npz")
    rows = np.arange(60)
    splits = {
        name: np.where(is_test, "test", "train")
        for name, is_test in (("a", rows < 12), ("b", rows > 47))
    }
    table = pd.DataFrame({"x": rows / 7, "y": rows % 2, "subject": rows // 4} | splits)
    table.to_csv("splits.csv", index=False)
    table.assign(x=[f"{row}.png" for row in rows])[["x", "y"]].to_csv("images.csv", index=False)
    Path("images").mkdir()
    for row in range(60):
        Image.new("L", (4, 4), 4 * row).save(f"images/{row}.png")
    Path("moved_images").symlink_to("images")
    torch.save(MLP((1, 32, 32), 10, [8, 8, 8]).state_dict(), "own.pt")


def build_override_pair(setting, context, change):
    before = (*BASE, *context.split())
    return before, (*before, *(change if "=" in change else f"{setting}={change}").split())


@cache
def get_reference_run_ids(overrides):
    return set(get_run_ids(*overrides))


@cache
def train_reference_run(overrides):
    """Return the run id and the weights, which all cases with equal `overrides` share."""
    (result,) = run_tiny_study(*PINNED, *overrides)
    return result.run.id, load_stored_weights(result)


def test_every_setting_is_classified():
    classified = [*ID_CHANGING_SETTINGS, *ID_PRESERVING_SETTINGS, *SEPARATELY_TESTED_SETTINGS]
    assert sorted(classified) == sorted(name for name, _ in iterate_settings())


@pytest.mark.parametrize("setting", ID_CHANGING_SETTINGS)
def test_training_setting_changes_run_id(setting):
    before, after = build_override_pair(setting, *ID_CHANGING_SETTINGS[setting])
    assert not get_reference_run_ids(before) & set(get_run_ids(*after))


@pytest.mark.parametrize("setting", ID_PRESERVING_SETTINGS)
@pytest.mark.slow
def test_other_setting_preserves_run_id_and_weights(setting):
    before, after = build_override_pair(setting, *ID_PRESERVING_SETTINGS[setting])
    expected_id, expected_weights = train_reference_run(before)
    (result,) = run_tiny_study(*PINNED, *after, "output_dir=second")
    assert result.run.id == expected_id
    assert are_tensors_equal(expected_weights, load_stored_weights(result, "second"))


def test_thread_count_affects_only_rounding():
    (one,), (two,) = (
        run_tiny_study(*PINNED, "variants=[hcl]", f"threads={n}", f"output_dir={n}") for n in "12"
    )
    assert one.run.id == two.run.id
    torch.testing.assert_close(load_stored_weights(one, "1"), load_stored_weights(two, "2"))


def test_device_type_and_compile_change_run_id():
    setup, ids = make_setup(*PINNED, *BASE), set()
    for device, compiles in (("cpu", False), ("cuda:0", False), ("cuda:1", False), ("cuda", True)):
        setup.workload.hardware = Hardware(torch.device(device), compile=compiles)
        ids |= {task.run.id for task in Comparison(setup).make_plan().tasks}
    assert len(ids) == 3


@pytest.mark.parametrize(
    "change",
    "lam=1 heads.kind=pooled heads.layers=[conv1] model.hidden_layers=[conv1,conv2]".split(),
)
def test_baseline_id_ignores_head_settings(change):
    (baseline_id, hcl_id), changed_ids = get_run_ids(), get_run_ids(change)
    assert [changed_ids[0] == baseline_id, changed_ids[1] == hcl_id] == [True, False]


def test_run_id_ignores_names_and_unused_settings():
    renamed = ("+variant.mine={targets:[fine]}", "variants=[baseline,mine]")
    assert get_run_ids(*renamed, "dataset.hierarchy=null", "closing_epochs=9") == get_run_ids()


def test_test_split_changes_run_id_only_if_word2vec_fits_on_it():
    for fit_on, is_same in (("train", True), ("all", False)):
        overrides = (*BASE, *TEXT.split(), f"dataset.word2vec.fit_on={fit_on}")
        assert (get_run_ids(*overrides) == get_run_ids(*overrides, "test_size=50")) == is_same


def test_run_id_serialization_is_stable():
    """A change orphans stored runs: give a new field a default, and keep existing defaults."""
    run = Run(
        data=TrainingData(fingerprint="f", input_shape=(4,)),
        model=ModelSpec(target="m"),
        method=MethodSpec(target="t"),
        heads=(Head("a", kind="scaled", own_gradient_scale=1.0, later_gradient_scale=1.0),),
        recipe=Recipe(
            lr=0.1, epochs=2, schedule="cosine", batch_size=128, momentum=0.9, weight_decay=0.0
        ),
        seed=0,
        numerics=NumericsConfig(device="cpu", precision="float32"),
    )
    content = (
        '{"arithmetic": {"device": "cpu", "precision": "float32"}, '
        '"data": {"fingerprint": "f", "input_shape": [4]}, "heads": [{"layer": "a"}], '
        '"method": {"target": "t"}, "model": {"target": "m"}, '
        '"recipe": {"epochs": 2, "lr": 0.1}, "seed": 0}'
    )
    assert run.id == hashlib.sha256(content.encode()).hexdigest()[:20]
