"""Verdicts as the report presents them, from synthetic results and small studies."""

import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from sklearn.datasets import load_breast_cancer
from support import PINNED, make_results_with_predictions, make_setup, run_tiny_study

from hcl_bench.cli.config import load_settings
from hcl_bench.report.building import Report
from hcl_bench.report.differences import plot_differences

CUSTOM_DATASET = (
    "model=mlp",
    "dataset=custom",
    "dataset.path=custom.npz",
    "train_size=999",
    "test_size=999",
)


def get_verdicts(*results, **options):
    table = Report([r for group in results for r in group], **options).frames["table"]
    return dict(zip(table["variant"], table["verdict"], strict=True))


def test_verdicts_cover_every_outcome_for_any_reference():
    variant_results = [
        make_results_with_predictions("baseline", 0.8),
        make_results_with_predictions("up", 0.85),
        make_results_with_predictions("down", 0.75),
        make_results_with_predictions("same", 0.8),
        make_results_with_predictions("high_variance", [0.7, 0.9, 0.75, 0.85]),
        make_results_with_predictions("diverged", [0.9, 0.9, 0.9, None]),
        make_results_with_predictions("chance_level", [0.9, 0.9, 0.9, 0]),
    ]
    assert get_verdicts(*variant_results) == {
        **{"baseline": "", "up": "better", "down": "worse", "same": "equivalent"},
        **{"high_variance": "undecided", "diverged": "unstable", "chance_level": "unstable"},
    }
    assert get_verdicts(*variant_results[:2], reference="up") == {"up": "", "baseline": "worse"}
    assert (
        get_verdicts(variant_results[0], variant_results[4], margin=20)["high_variance"]
        == "equivalent"
    )
    assert (
        get_verdicts(variant_results[1], variant_results[5], reference="diverged")["up"]
        == "unstable"
    )


def test_holm_correction_applies_per_row_and_flags_across_table():
    def make_small_gain_results(**changes):
        accuracies = [0.81, 0.83, 0.82, 0.84]
        return make_results_with_predictions(
            "baseline", 0.8, **changes
        ) + make_results_with_predictions("hcl", accuracies, **changes)

    assert get_verdicts(make_small_gain_results())["hcl"] == "better"
    others = [make_results_with_predictions(name, 0.8) for name in "abcd"]
    assert get_verdicts(make_small_gain_results(), *others)["hcl"] == "undecided"
    report = Report([r for budget in "abcde" for r in make_small_gain_results(budget=budget)])
    verdict = "better at these settings"
    assert {row["Verdict"] for row in report.tables["table"]} == {f"{verdict} †"}
    for conclusions, label in (
        (report.conclusions, f"{verdict} †"),
        (report.conclusions[:1], verdict),
    ):
        plot_differences(axes := Figure().add_subplot(), conclusions)
        assert {text.get_text() for text in axes.texts} == {label}


def test_undecided_verdict_includes_command_with_required_seeds():
    report = Report(
        make_results_with_predictions("baseline", 0.8)
        + make_results_with_predictions("hcl", [0.8, 0.83, 0.79, 0.84])
    )
    (answer,) = report.conclusions
    assert answer.claim == "No clear difference between HCL and the baseline at these settings."
    seeds = load_settings(*shlex.split(answer.command)[1:]).seeds
    assert seeds == tuple(range(answer.test_result.seeds_needed))
    assert f"{len(seeds)} seeds would decide" in answer.advice


def test_diverged_seed_is_reported_as_unstable_in_every_format():
    report = Report(
        make_results_with_predictions("baseline", 0.8)
        + make_results_with_predictions("hcl", [0.9, None, 0.9, None])
    )
    report.write(Path("r"))
    for name in ("table.csv", "table.md", "table.tex", "report.html"):
        assert "unstable" in Path("r", name).read_text("utf-8")
    assert "HCL diverged in 2 of 4 seeds" in report.format_summary(Path("r"))
    assert not report.problems


def test_validation_outlier_is_not_treated_as_divergence():
    x, y = load_breast_cancer(return_X_y=True)
    np.savez("custom.npz", x=x, y=y)
    validation_inputs = make_setup(*CUSTOM_DATASET).workload.dataset.validation.inputs[:, None]
    x[np.isclose(x, validation_inputs, rtol=1e-5).all(axis=2).any(axis=0).nonzero()[0][0], 9] = 1e7
    np.savez("custom.npz", x=x, y=y)
    results = run_tiny_study(*CUSTOM_DATASET, *PINNED, "epochs=15", "batch_size=32")
    assert 1 < max(epoch.val_loss["output"] for r in results for epoch in r.record.history) < 2
    assert all(result.get_accuracy() > 92 for result in results)


def test_majority_class_predictor_is_unstable_under_either_metric():
    labels = (np.arange(400) % 10 == 0).astype(int)
    np.savez("custom.npz", x=np.random.default_rng(0).normal(size=(400, 5)), y=labels)
    options = (*CUSTOM_DATASET, *PINNED, "budget=quick", "epochs=8", "seeds=[0,1]")
    (answer,) = Report(run_tiny_study(*options)).conclusions
    assert answer.test_result.verdict == "unstable"
    assert "largest class (90.0%)" in answer.evidence
    assert "metric=balanced_accuracy" in answer.advice

    Report(results := run_tiny_study(*options, "metric=balanced_accuracy")).write(Path("r"))
    assert pd.read_csv("r/table.csv")["mean"].tolist() == [50, 50]
    assert results[0].record.validation_score.percent == 50
    confusion = pd.read_csv("r/confusion.csv").query("variant == 'hcl'")
    assert confusion[["true", "predicted", "count"]].to_numpy().tolist() == [[0, 0, 72], [1, 0, 8]]


def test_report_notes_run_that_reaches_max_epochs_before_early_stopping():
    def train_and_get_notes(*options):
        length_independent_schedule = ("schedule=constant", "warm_up_steps=0")
        (result,) = run_tiny_study(
            *PINNED, "variants=[baseline]", *length_independent_schedule, *options
        )
        return len(result.record.history), "".join(Report([result]).notes)

    stopped_at, notes = train_and_get_notes("epochs=99", "patience=3")
    assert stopped_at < 99 and "early stopping" not in notes
    assert "early stopping" not in train_and_get_notes(f"epochs={stopped_at}", "patience=3")[1]
    assert "early stopping" not in train_and_get_notes("epochs=2")[1]
    truncated_notes = train_and_get_notes(f"epochs={stopped_at - 1}", "patience=3")[1]
    assert "Baseline ran out of epochs before early stopping in 1 of 1 runs" in truncated_notes


def test_layer_differences_match_paired_t_interval():
    Report(run_tiny_study(*PINNED, "model=mlp", "seeds=[0,1,2]")).write(Path("r"))
    layer_differences = pd.read_csv("r/layer_differences.csv").set_index(["quantity", "layer"])
    by_seed = (
        pd.read_csv("r/gdv.csv").query("layer == 'dense2'").pivot(index="seed", columns="variant")
    )
    for quantity in ("gdv", "probe_acc"):
        seed_differences = (by_seed[quantity]["hcl"] - by_seed[quantity]["baseline"]).astype(float)
        expected = [
            seed_differences.mean(),
            seed_differences.mean() + 4.303 * seed_differences.sem(),
        ]
        row = layer_differences.loc[quantity, "dense2"]
        assert [row["difference"], row["ci_high"]] == pytest.approx(expected, rel=0.01)


def test_ranking_reports_control_with_equal_gain():
    variant_results = [
        make_results_with_predictions("baseline", 0.8),
        make_results_with_predictions("hcl", 0.83),
        make_results_with_predictions("dsn", 0.9),
    ]
    report = Report(
        [
            r
            for group in (*variant_results, make_results_with_predictions("placebo", 0.84))
            for r in group
        ]
    )
    ranked = [row["Variant"] for row in report.tables["ranking"]]
    assert ranked == ["DSN", "Placebo head (control)", "HCL", "Baseline"]
    (control_note,) = report.controls
    assert (
        "Placebo head gains +4.00, which is not measurably less than HCL (+3.00)." in control_note
    )


def test_better_control_is_compared_with_undecided_method_of_higher_mean():
    variant_results = [
        make_results_with_predictions("baseline", 0.8),
        make_results_with_predictions("hcl", [0.79, 0.9, 0.8, 0.88]),
    ]
    report = Report(
        [
            r
            for group in (*variant_results, make_results_with_predictions("placebo", 0.84))
            for r in group
        ]
    )
    assert [result.verdict for result in report.rows[0].test_results[1:]] == ["undecided", "better"]
    (control_note,) = report.controls
    assert "gains +4.00, which is not measurably less than HCL (+4.25)." in control_note
