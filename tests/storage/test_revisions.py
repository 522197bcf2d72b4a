"""An edit that changes a computation retrains, and unchanged code keeps its run ids."""

import importlib
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import PINNED, TINY, get_run_ids, make_setup, run_tiny_study, save_newsgroups
from torch import nn

from hcl_bench.cli.config import load_settings
from hcl_bench.heads import classifiers, feature_hooks
from hcl_bench.methods import dsn, hcl, hierarchical
from hcl_bench.models import mlp
from hcl_bench.report.rows import group_rows
from hcl_bench.storage.study_store import read_results
from hcl_bench.study import revisions
from hcl_bench.study.setup import Setup
from hcl_bench.training.hardware import choose_hardware

SMALL = ("model=mlp", "model.widths=[8,8]", "dataset.image_size=8")
CUSTOM = ("model=custom", "model._target_=user_net.Net", "dataset.image_size=8")
CUSTOM += ("variants=[baseline]",)
MODEL_SOURCE = """
from omegaconf import OmegaConf
from torch import nn
{header}

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.ReLU())
        self.output = nn.Linear(32, 10)
        {constructor}

    def forward(self, x):
        x = self.hidden(x)
        {forward}
        return self.output(x)
"""
LOAD_YAML = "OmegaConf.load('net.yaml')"
# name -> (parts of MODEL_SOURCE, edited file, content before and after)
EDITS = {
    "global_yaml": (
        {"header": f"C = {LOAD_YAML}", "forward": "x = nn.functional.dropout(x, C.p)"},
        *("net.yaml", "p: 0.1", "p: 0.9"),
    ),
    "yaml_in_forward": (
        {"forward": f"x = nn.functional.dropout(x, {LOAD_YAML}.p, self.training)"},
        *("net.yaml", "p: 0.1", "p: 0.101"),
    ),
    "yaml_in_eval_mode": (
        {"forward": f"x = x if self.training else x * {LOAD_YAML}.p"},
        *("net.yaml", "p: 0.1", "p: 0.2"),
    ),
    "yaml_in_backward": (
        {"forward": f"x = x.detach() + (x - x.detach()) * {LOAD_YAML}.p"},
        *("net.yaml", "p: 1", "p: 0.5"),
    ),
    "import_in_constructor": (
        {"constructor": "import user_helper; self.f = user_helper.f", "forward": "x = self.f(x)"},
        *("user_helper.py", "def f(x): return x", "def f(x): return x.tanh()"),
    ),
    "import_in_unprobed_branch": (
        {"forward": "if len(x) > 9: import user_helper; x = user_helper.f(x)"},
        *("user_helper.py", "def f(x): return x", "def f(x): return x.tanh()"),
    ),
}


@pytest.fixture(autouse=True)
def user_modules(isolated, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield
    unload_user_modules()


def unload_user_modules():
    for name in ("user_net", "user_helper"):
        sys.modules.pop(name, None)
    importlib.invalidate_caches()


def write_model(header="", constructor="", forward=""):
    source = MODEL_SOURCE.format(header=header, constructor=constructor, forward=forward)
    Path("user_net.py").write_text(source)


def get_custom_run_ids(*overrides):
    unload_user_modules()
    return get_run_ids(*CUSTOM, *overrides)


def use_sigmoid_in_mlp(patch):
    patch.setattr(mlp.nn, "ReLU", nn.Sigmoid)


def list_behavior_files():
    return sorted(Path("outputs/behaviors").glob("*/*.json"))


@pytest.mark.parametrize("edit", EDITS)
def test_dependency_edit_retrains_until_reverted(edit, capsys):
    parts, file, before, after = EDITS[edit]
    write_model(**parts)
    run_ids = []
    for content in (before, after, before, after):
        Path(file).write_text(content)
        run_ids.append(get_custom_run_ids())
    assert run_ids[0] == run_ids[2] != run_ids[1] == run_ids[3]
    (line,) = capsys.readouterr().out.splitlines()
    assert line.startswith("Retraining model Net") and "has changed" in line


def test_builtin_model_edit_keeps_old_runs_in_separate_row(monkeypatch, capsys):
    overrides = (*PINNED, *SMALL, "variants=[baseline]")
    (old,) = run_tiny_study(*overrides)
    with monkeypatch.context() as patch:
        use_sigmoid_in_mlp(patch)
        (new,) = run_tiny_study(*overrides)
    assert "Retraining model mlp" in capsys.readouterr().out
    assert old.run.model.source is None and new.record.history != old.record.history
    rows = group_rows(read_results(Path("outputs")))
    assert sorted([r.run.id for r in row.results] for row in rows) == sorted(
        [[old.run.id], [new.run.id]]
    )
    assert run_tiny_study(*overrides)[0].record == old.record


@pytest.mark.parametrize(
    ("overrides", "owner", "name", "replacement"),
    [
        ("variants=[baseline,hcl]", hcl, "sum_weighted_losses", lambda lam, x: 1.01 * lam * sum(x)),
        ("variants=[baseline,hcl] heads.kind=slow", classifiers, "MAX_FULL_LR_WIDTH", 4),
        ("variants=[baseline,hcl]", classifiers, "flatten_features", torch.tanh),
        ("variants=[baseline,dsn]", dsn, "MAX_HINGE_CLASSES", 5),
        (
            "variants=[baseline,dsn]",
            dsn.DeeplySupervised.model_fields["heads_until"],
            "default",
            0.26,
        ),
        (
            "variants=[baseline,simultaneous] branches.layers=[dense1] branches.l2=0.01",
            *(hierarchical.Hierarchical, "_compute_l2_penalty", lambda self, branch: 0.0),
        ),
        (
            "variants=[baseline,simultaneous] branches.layers=[dense1]",
            *(feature_hooks, "_scale_gradient", lambda features, scale: features),
        ),
    ],
)
def test_builtin_method_edit_retrains_only_its_variant(
    overrides, owner, name, replacement, monkeypatch
):
    overrides = (*SMALL, *overrides.split())
    before = get_run_ids(*overrides)
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, replacement)
        after = get_run_ids(*overrides)
    assert [a == b for a, b in zip(before, after, strict=True)] == [True, False]
    assert get_run_ids(*overrides) == before


def test_config_edit_retrains_method_with_state_and_views():
    Path("user_helper.py").write_text(
        "from omegaconf import OmegaConf\nfrom torch import nn\nfrom hcl_bench import Method\n"
        "class Stateful(Method):\n"
        "    view_count = 2\n"
        "    def build_state(self, shapes, class_count, sample_count):\n"
        "        return nn.Embedding(sample_count, shapes[0][0])\n"
        "    def loss(self, final, hidden, progress):\n"
        "        distance = (hidden[0].features - self.state(final.sample_indices)).square()\n"
        f"        return final.cross_entropy + {LOAD_YAML}.p * distance.mean()"
    )
    overrides = (*SMALL, "+variant.mine={_target_:user_helper.Stateful}", "variants=[mine]")
    run_ids = []
    for content in ("p: 0.1", "p: 0.2", "p: 0.1"):
        Path("net.yaml").write_text(content)
        run_ids.append(get_run_ids(*overrides))
    assert run_ids[0] == run_ids[2] != run_ids[1]


def test_method_revision_does_not_depend_on_axes(monkeypatch):
    def get_revision(*overrides):
        return make_setup(*SMALL, *overrides).variants["hcl"].code_hash

    assert get_revision("lam=0.3") is get_revision("grid.lam=[2,3]") is None
    monkeypatch.setattr(hcl, "sum_weighted_losses", lambda lam, losses: 2 * lam * sum(losses))
    assert get_revision("lam=7") == get_revision("grid.lam=[2,3]") is not None


def test_comment_and_docstring_edits_keep_run_ids(capsys):
    write_model()
    expected = get_custom_run_ids()
    write_model(header="\n# A comment.\n", forward="# Another.")
    Path("user_net.py").write_text('"""A docstring."""' + Path("user_net.py").read_text())
    assert get_custom_run_ids() == expected
    assert not capsys.readouterr().out


def test_process_dependent_values_keep_run_ids_in_any_store():
    write_model(
        header="import time, uuid\nSTART = time.time()\nNAME = f'{START}-{uuid.uuid4()}'",
        constructor="self.created, self.address = time.perf_counter(), id(self)",
    )
    assert get_custom_run_ids() == get_custom_run_ids("output_dir=second")


def test_script_hash_is_equal_under_any_hash_seed():
    Path("script.py").write_text(
        "import time\nfrom hcl_bench.code_hashing import hash_code, hash_normalized_code\n"
        "START, NAMES = time.time(), frozenset('abcdefgh')\nTICK = time.perf_counter()\n"
        "def collate(x): return x in {'p', 'q', 'r', 's', 't'} or x in NAMES or START\n"
        "def make(): return collate, TICK\n"
        "print(hash_code(collate), hash_normalized_code(make))"
    )
    first, second = (
        subprocess.check_output(
            [sys.executable, "script.py"], env=os.environ | {"PYTHONHASHSEED": seed}
        )
        for seed in "12"
    )
    assert first == second


@pytest.mark.parametrize(
    "parts",
    [
        {"forward": "x = x + float(np.random.default_rng().normal()) + random.random()"},
        {"constructor": "self.output.bias.data += np.random.default_rng().random()"},
    ],
)
def test_nondeterministic_model_keeps_run_ids(parts, monkeypatch):
    generator = np.random.default_rng(0)  # a probe neither seeds nor restores it
    monkeypatch.setattr(
        np.random,
        "default_rng",
        lambda *seed, new=np.random.default_rng: new(*seed) if seed else generator,
    )
    write_model(header="import random, numpy as np", **parts)
    assert get_custom_run_ids() == get_custom_run_ids() == get_custom_run_ids()


def test_different_rounding_keeps_run_ids(monkeypatch):
    overrides = ("model=resnet18", "model.width=8", "dataset.image_size=16")
    expected, convolve = get_run_ids(*overrides), nn.functional.conv2d

    def convolve_in_float64(x, weight, *options):
        return convolve(x.double(), weight.double(), *options).float()

    monkeypatch.setattr(nn.functional, "conv2d", convolve_in_float64)
    assert get_run_ids(*overrides) == expected
    monkeypatch.setattr(revisions, "RELATIVE_TOLERANCE", 0)  # leaves only the measured noise
    assert get_run_ids(*overrides, "variants=[baseline]") == expected[:1]


def test_runs_stored_under_exact_hash_are_reused_until_edit(monkeypatch):
    forward = "if len(x) > 999: import user_helper"
    write_model(forward=forward)
    Path("user_helper.py").write_text("GAIN = 1")
    with monkeypatch.context() as patch:
        patch.setattr(revisions, "_get_initial_source", lambda code, _: code and code.exact)
        (stored,) = run_tiny_study(*PINNED, *CUSTOM)
    shutil.rmtree("outputs/behaviors")
    assert get_custom_run_ids() == [stored.run.id] != get_custom_run_ids("output_dir=second")
    Path("user_helper.py").write_text("GAIN = 2")  # the exact hash omits this file
    assert get_custom_run_ids() != [stored.run.id]
    Path("user_helper.py").write_text("GAIN = 1")
    write_model(header="# A comment.", forward=forward)
    assert get_custom_run_ids() == [stored.run.id]


def test_edit_before_first_probe_is_detected_from_stored_predictions(monkeypatch, capsys):
    overrides = (*SMALL, "variants=[baseline]", "epochs=6", "batch_size=16")
    (stored,) = run_tiny_study(*PINNED, *overrides)
    shutil.rmtree("outputs/behaviors")
    with monkeypatch.context() as patch:
        use_sigmoid_in_mlp(patch)
        assert get_run_ids(*overrides) != [stored.run.id]
    assert "stored predictions" in capsys.readouterr().out
    assert get_run_ids(*overrides) == [stored.run.id]
    assert not capsys.readouterr().out


def test_merged_stores_that_disagree_reuse_neither(monkeypatch):
    (original_id, _) = get_run_ids(*SMALL)
    use_sigmoid_in_mlp(monkeypatch)
    get_run_ids(*SMALL, "output_dir=second")
    shutil.copytree("second", "outputs", dirs_exist_ok=True)
    assert get_run_ids(*SMALL)[0] == get_run_ids(*SMALL)[0] != original_id


@pytest.mark.parametrize("is_edited", [False, True])
def test_corrupt_record_is_restored_only_by_equal_behavior(is_edited, monkeypatch, capsys):
    before = get_run_ids(*SMALL)
    for path in list_behavior_files():
        path.write_text(path.read_text().replace("1", "2"))
    if is_edited:
        use_sigmoid_in_mlp(monkeypatch)
    assert (get_run_ids(*SMALL) != before) == is_edited
    assert ("is corrupt" in capsys.readouterr().out) == is_edited


def test_dry_run_detects_edit_without_writing(monkeypatch):
    before, paths = get_run_ids(*SMALL), list_behavior_files()
    use_sigmoid_in_mlp(monkeypatch)
    assert get_run_ids(*SMALL, "dry_run=true") != before
    assert list_behavior_files() == paths


def test_probe_does_not_fit_word2vec():
    save_newsgroups()
    setup = make_setup("model=mlp", "dataset=20newsgroups", "dry_run=true")
    assert "encoded" not in vars(setup.workload)
    assert not Path("outputs").exists()


def test_probe_leaves_generators_and_shared_modules_unchanged():
    write_model(
        header="import random\nNORM = nn.BatchNorm1d(32).requires_grad_(False).eval()",
        constructor="self.norm = NORM",
        forward="x = self.norm(x) * (random.random() if self.training else 1)",
    )
    norm = importlib.import_module("user_net").NORM
    settings = load_settings(*TINY, *PINNED, *CUSTOM)
    python_state, torch_state = random.getstate(), torch.get_rng_state()
    setup = Setup(settings, choose_hardware(settings))
    assert random.getstate() == python_state and torch.equal(torch.get_rng_state(), torch_state)
    assert not (norm.training or norm.running_mean.any() or norm.num_batches_tracked)
    assert all(weight.grad is None for weight in setup.trace.model.parameters())


def test_backbone_runs_once_in_train_mode_for_all_variants():
    write_model(header="MODES = set()", forward="MODES.add((self.training, object()))")
    make_setup(*CUSTOM, "variants=[baseline,hcl,dsn]", "lam=null", "grid.lam=[1,2,3]")
    assert sum(is_training for is_training, _ in sys.modules["user_net"].MODES) == 1
