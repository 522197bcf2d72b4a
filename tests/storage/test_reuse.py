"""External initial weights, code edits that change run ids, and corrupt checkpoints."""

import argparse
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import (
    PINNED,
    are_tensors_equal,
    build_network,
    get_run_directory,
    get_run_ids,
    load_stored_weights,
    make_setup,
    run_interrupted_study,
    run_tiny_study,
)

from hcl_bench import attach_heads, load_run
from hcl_bench.errors import UserError
from hcl_bench.models.lenet5 import LeNet5
from hcl_bench.storage import checkpoints
from hcl_bench.storage.serialization import CorruptFileError
from hcl_bench.training.predictions import predict_split

SINGLE_RUN = (*PINNED, "variants=[baseline]")


def test_output_rows_are_matched_by_class_name():
    labels, overrides = np.arange(600) % 12, ("dataset=custom", "model=mlp", "train_size=999")
    x = 4 * np.eye(12)[labels] + np.random.default_rng(0).normal(0, 0.3, (2, 600, 12))
    np.savez("numbers.npz", x=x[0], y=labels)
    np.savez("names.npz", x=x[1], y=np.where(labels == 5, "new", labels.astype(str)))
    (result,) = run_tiny_study(
        *SINGLE_RUN, *overrides, "dataset.path=numbers.npz", "epochs=20", "batch_size=32"
    )
    setup = make_setup(*overrides, "dataset.path=names.npz", f"weights={get_run_directory(result)}")
    network = build_network(setup, "baseline")
    predictions = predict_split(network, setup.workload.get_splits().test, 64)
    assert predictions.correct[predictions.labels != 11].all()
    assert network.backbone.output.weight.isfinite().all()


def test_pretraining_samples_are_excluded_at_any_image_size():
    overrides = ("model=resnet18", "model.width=2", "epochs=1", "train_size=900")
    (result,) = run_tiny_study(*SINGLE_RUN, *overrides, "dataset.image_size=8")
    fine_tuning = (*overrides, "dataset.split_seed=1", f"weights={get_run_directory(result)}")
    same, larger = (
        make_setup(*fine_tuning, f"dataset.image_size={side}").workload.dataset for side in (8, 16)
    )
    assert len(same.test) == len(larger.test) < 70


@pytest.mark.parametrize("prefix", ["_orig_mod.", "model.", "net.module._orig_mod.", "heads"])
def test_state_dict_loads_with_key_prefix_and_metadata(prefix):
    model = LeNet5((1, 32, 32), 10)
    stored = {prefix + key: value for key, value in model.state_dict().items()}
    if prefix == "heads":
        stored = attach_heads(model, ["conv1"], torch.zeros(1, 1, 32, 32)).state_dict()
    extras = {"best": np.float64(0.9), "curve": np.arange(3), "args": argparse.Namespace(lr=1)}
    torch.save({"state_dict": stored, **extras}, "w.pt")
    initial_weights = build_network(make_setup("weights=w.pt"), "baseline").backbone.state_dict()
    assert are_tensors_equal(model.state_dict(), initial_weights)


def test_unsafe_global_is_named_in_error():
    torch.save({"state_dict": {}, "loss": torch.nn.MSELoss()}, "w.pt")
    with pytest.raises(UserError, match=r"it contains torch\.nn\.modules\.loss\.MSELoss"):
        make_setup("weights=w.pt")


@pytest.mark.parametrize(("file", "edit"), [("sizes.py", "SLOPE = 0.2  # new"), ("gain.json", "3")])
def test_editing_model_dependency_changes_run_ids(file, edit, monkeypatch):
    Path("nets").mkdir()
    sources = {
        "__init__.py": "",
        "sizes.py": "SLOPE = 0.1",
        "gain.json": "2",
        "small.py": "import json, pathlib\nfrom torch import nn\nfrom .sizes import SLOPE\n"
        "GAIN = json.loads(pathlib.Path('nets/gain.json').read_text())\n"
        "class Act(nn.Module):\n    def forward(self, x): return GAIN * x.max(SLOPE * x)\n"
        "def make():\n"
        "    return nn.Sequential(nn.Flatten(), nn.Linear(1024, 4), Act(), nn.Linear(4, 10))",
    }
    for name, source in sources.items():
        Path("nets", name).write_text(source)
    monkeypatch.syspath_prepend(Path.cwd())

    def import_and_get_run_ids():
        run_ids = get_run_ids("model=custom", "model._target_=nets.small.make")
        for module in ("nets", "nets.sizes", "nets.small"):
            del sys.modules[module]
        return run_ids

    expected = import_and_get_run_ids()
    assert import_and_get_run_ids() == expected
    Path("nets", file).write_text(edit)
    assert not set(import_and_get_run_ids()) & set(expected)


def test_predict_rejects_wrong_pixel_range_and_nan():
    model, images = (
        load_run(get_run_directory(*run_tiny_study(*SINGLE_RUN))),
        make_setup().workload.dataset.test.inputs,
    )
    assert model.predict(images.astype(float)) == model.predict(images)
    for invalid_images, message in (
        (images / 255, "from 0 to 255"),
        (images * 257.0, "range"),
        (images * np.nan, "NaN"),
    ):
        with pytest.raises(UserError, match=message):
            model.predict(invalid_images)


def test_bit_flip_in_resume_checkpoint_is_detected(monkeypatch):
    path = run_interrupted_study(monkeypatch, 1, *SINGLE_RUN, "model=mlp", "model.widths=[2,2]")
    content = path.read_bytes()
    for index in [*range(0, len(content), 97), *range(len(content) - 200, len(content))]:
        path.write_bytes(content[:index] + bytes([content[index] ^ 16]) + content[index + 1 :])
        with pytest.raises(CorruptFileError):
            checkpoints.load_resume_checkpoint(path.parent)


def test_run_with_corrupt_weights_is_retrained():
    (result,) = run_tiny_study(*SINGLE_RUN)
    expected, path = load_stored_weights(result), get_run_directory(result) / "weights.pt"
    path.write_bytes(path.read_bytes()[:-500])
    assert are_tensors_equal(expected, load_stored_weights(*run_tiny_study(*SINGLE_RUN)))
