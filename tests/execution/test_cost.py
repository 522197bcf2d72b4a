import pytest
from support import PINNED, make_setup, run_interrupted_study

from hcl_bench.execution.cost import Cost
from hcl_bench.study.comparison import Comparison
from hcl_bench.study.description import describe_plan


@pytest.mark.parametrize(("options", "may_stop"), [((), False), (("patience=1",), True)])
def test_cost_description_mentions_early_stopping_only_with_patience(options, may_stop):
    comparison = Comparison(make_setup(*PINNED, *options))
    sweep_total = Cost(runs=1, max_runs=1) + comparison.cost
    for text in (describe_plan(comparison), str(sweep_total), comparison.cost.time):
        assert text.endswith("or less where runs stop early") == may_stop


def test_cost_excludes_epochs_completed_before_resume(monkeypatch):
    def estimate_seconds(epochs):
        return Comparison(make_setup(*options, f"epochs={epochs}")).cost.seconds

    options = (*PINNED, "variants=[baseline]", "checkpoint_seconds=0")
    full_run_seconds = estimate_seconds(5)
    checkpoint = run_interrupted_study(monkeypatch, 3, *options, "epochs=5")
    assert estimate_seconds(5) == pytest.approx(estimate_seconds(2))
    assert estimate_seconds(5) < full_run_seconds
    checkpoint.write_bytes(b"corrupt")
    assert estimate_seconds(5) == full_run_seconds


def test_cost_excludes_epochs_skipped_by_early_stopping(monkeypatch):
    # At lr=1e-12 the score never improves, so the main phase stops after its second epoch.
    options = (*PINNED, "lr=1e-12", "patience=1", "variants=[simultaneous]", "closing_epochs=2")
    options += ("checkpoint_seconds=0",)
    seconds = []
    for epochs in ("epochs=5", "epochs=50"):
        run_interrupted_study(monkeypatch, 3, *options, epochs)
        seconds.append(Comparison(make_setup(*options, epochs)).cost.seconds)
    assert seconds[0] == pytest.approx(seconds[1])
