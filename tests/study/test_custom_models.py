import sys
from pathlib import Path

import pytest
from support import PINNED, get_run_ids, load_stored_weights, make_setup, run_tiny_study

from hcl_bench.errors import UserError

SOURCE = """
from custom_helper import activation
from torch import nn

class Net(nn.Module):
    def __init__(self, num_classes, width=4):
        super().__init__()
        self.conv = nn.Conv2d(1, width, 8, stride=8)
        self.dense, self.last = nn.Linear(16 * width, 20), nn.Linear(20, num_classes)

    def forward(self, images):
        return self.last(activation(self.dense(self.conv(images).view(len(images), -1)))).squeeze()
"""

CUSTOM_MODEL = ("model=custom", "model._target_=custom_net.Net")


@pytest.fixture
def custom_model_files(monkeypatch):
    Path("custom_net.py").write_text(SOURCE)
    Path("custom_helper.py").write_text("def activation(x): return x.relu()")
    monkeypatch.syspath_prepend(Path.cwd())
    yield
    for module in ("custom_net", "custom_helper"):
        sys.modules.pop(module, None)


def test_custom_model_trains_from_user_module(custom_model_files):
    # With 100 test samples, the last batch has one sample, whose batch axis Net squeezes away.
    _, hcl = run_tiny_study(*PINNED, *CUSTOM_MODEL, "+model.width=3", "batch_size=99")
    assert list(hcl.measured.test_acc) == ["output", "conv"]
    assert load_stored_weights(hcl)["backbone.conv.weight"].shape == (3, 1, 8, 8)


@pytest.mark.parametrize("file", ["custom_net.py", "custom_helper.py"])
def test_custom_model_source_edit_changes_run_ids(custom_model_files, file):
    before = get_run_ids(*CUSTOM_MODEL)
    Path(file).write_text(Path(file).read_text() + " + 1")
    assert not set(get_run_ids(*CUSTOM_MODEL)) & set(before)


def test_custom_model_with_wrong_input_shape_is_rejected(custom_model_files):
    with pytest.raises(
        UserError, match=r"Net does not fit digits's samples of shape \(1, 16, 16\)"
    ):
        make_setup(*CUSTOM_MODEL, "dataset.image_size=16")
