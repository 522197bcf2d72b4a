"""User-defined methods."""

import sys
from pathlib import Path

import pytest
from support import (
    PINNED,
    TINY,
    are_tensors_equal,
    find_last_report,
    get_run_directory,
    get_run_ids,
    load_stored_weights,
    read_report_csv,
    run_cli,
    run_interrupted_study,
    run_tiny_study,
)

from hcl_bench import load_run
from hcl_bench.cli.config import load_settings
from hcl_bench.study.comparison import Comparison
from hcl_bench.study.setup import Setup
from hcl_bench.training.hardware import choose_hardware

SOURCE = """
from torch import nn

from hcl_bench import Method


class Rising(Method):
    strength: float = 1.0
    search = {"strength": [0.1, 0.5]}

    def classifier(self, shape, num_classes, kind):
        return nn.Sequential(nn.Dropout(0.2), nn.Linear(shape[0], num_classes))

    def loss(self, final, hidden, progress):
        return final.cross_entropy + self.strength * progress * hidden[0].cross_entropy
"""
CUSTOM_METHOD = (
    "model=mlp",
    "+variant.rising={_target_:own_method.Rising}",
    "variants=[baseline,rising]",
)


@pytest.fixture(autouse=True)
def custom_method_module(isolated, monkeypatch):
    Path("own_method.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(Path.cwd())
    yield
    sys.modules.pop("own_method", None)


@pytest.mark.slow
def test_custom_method_runs_from_cli_to_report():
    result = run_cli(*TINY, *CUSTOM_METHOD, "epochs=12", "batch_size=32", "search_scope=shared")
    assert result.returncode == 0, result.stderr
    runs, table = read_report_csv("runs"), read_report_csv("table").set_index("variant")
    search = runs.query("variant == 'rising' and stage == 'search'")
    assert sorted(search["strength"]) == [0.1, 0.1, 0.5, 0.5]
    assert runs["lam"].isna().all()
    assert table["strength"]["rising"] in (0.1, 0.5)
    assert table["difference"]["rising"] == table["mean"]["rising"] - table["mean"]["baseline"]
    assert "own_method.Rising" in (find_last_report() / "report.html").read_text("utf-8")


def test_custom_method_resumes_bit_for_bit_and_loads(monkeypatch):
    options = (*PINNED, *CUSTOM_METHOD, "variants=[rising]", "+grid.strength=[2]", "epochs=4")
    (uninterrupted,) = run_tiny_study(*options, "output_dir=uninterrupted")
    run_interrupted_study(monkeypatch, 2, *options)
    (resumed,) = run_tiny_study(*options)
    assert resumed.record.history == uninterrupted.record.history
    assert are_tensors_equal(
        load_stored_weights(resumed), load_stored_weights(uninterrupted, "uninterrupted")
    )
    assert are_tensors_equal(
        load_run(get_run_directory(resumed)).network.state_dict(), load_stored_weights(resumed)
    )


def test_editing_custom_method_changes_only_its_run_ids():
    before = get_run_ids(*CUSTOM_METHOD, "+variant.rising.strength=1")
    Path("own_method.py").write_text(SOURCE.replace("hidden[0]", "hidden[1]"))
    after = get_run_ids(*CUSTOM_METHOD, "+variant.rising.strength=1")
    assert [a == b for a, b in zip(before, after, strict=True)] == [True, False]


def test_notebook_method_is_hashed_by_code_and_referenced_values():
    def get_method_run_ids(source, gain=1.0):
        cell = {"__name__": "__main__", "gain": gain}
        exec(source.replace("self.strength *", "gain * self.strength *"), cell)
        settings = load_settings(
            *TINY, *PINNED, "model=mlp", "variants=[baseline]", methods={"own": cell["Rising"]}
        )
        plan = Comparison(Setup(settings, choose_hardware(settings))).make_plan()
        return {task.run.id for task in plan.tasks if task.variant == "own"}

    assert len(get_method_run_ids(SOURCE)) == 2
    assert get_method_run_ids(SOURCE) == get_method_run_ids(f"\n\n{SOURCE}")
    edits = [("hidden[0]", "hidden[1]"), ("0.2", "0.3"), ("float = 1.0", "float = 0.5")]
    for other in (
        get_method_run_ids(SOURCE, gain=2.0),
        *(get_method_run_ids(SOURCE.replace(*edit)) for edit in edits),
    ):
        assert not other & get_method_run_ids(SOURCE)
