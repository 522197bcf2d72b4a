"""How a report states tuning, looks, partial studies and paired seeds."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from speedups import skip_figures
from support import make_result, make_results_with_predictions

from hcl_bench.evaluation.measurement import pack_classes
from hcl_bench.report import panels
from hcl_bench.report.building import Report
from hcl_bench.report.differences import plot_differences
from hcl_bench.settings.points import Point

SMALL_GAINS = [0.81, 0.83, 0.82, 0.84]  # over 0.8, with a p-value between 0.5% and 5%


@pytest.fixture(autouse=True)
def skip_figure_files(monkeypatch):
    skip_figures(monkeypatch.setattr)


def change_study(results, **changes):
    return [replace(result, study=replace(result.study, **changes)) for result in results]


def make_searched_results(variant, accuracy, scope="per_seed", log_scale_axes=("lr",)):
    """Return four seeds' runs. Per-seed searches of three rates choose 1, 2, 2 and 4."""
    results = []
    for final in make_results_with_predictions(variant, accuracy, search_scope=scope):
        seed, is_shared = final.trial.seed, scope == "shared"
        choice = Point(lr=2.0 if is_shared else (1.0, 2.0, 2.0, 4.0)[seed])
        record = replace(
            final.variant_record,
            log_scale_axes=log_scale_axes,
            choice=choice if is_shared else None,
            choices_by_seed=[] if is_shared else [(seed, choice)],
        )
        runs = [replace(final, trial=replace(final.trial, point=choice))]
        for lr in (1.0, 2.0, 4.0):
            val = 50 + (lr == choice["lr"])
            trial = make_result(variant, seed, val=val, lr=lr, stage="search", search_scope=scope)
            runs.append(replace(trial, trial=replace(trial.trial, point=Point(lr=lr))))
        results += [replace(run, variant_record=record) for run in runs]
    return results


def make_pair(accuracies=0.9, **changes):
    baseline = make_results_with_predictions("baseline", 0.8, **changes)
    return baseline + make_results_with_predictions("hcl", accuracies, **changes)


def test_per_seed_report_shows_median_and_spread_of_choices():
    report = Report(make_searched_results("baseline", 0.8) + make_searched_results("hcl", 0.9))
    report.write(Path("r"))
    (line,) = report.tables["table"]
    assert (line["lr"], line["Trials"]) == ("2 / 2", "3 / 3")
    choices = pd.read_csv("r/choices.csv").query("variant == 'hcl'")
    assert choices[["seed", "trials", "lr"]].to_numpy().T.tolist() == [
        [0, 1, 2, 3],
        [3, 3, 3, 3],
        [1, 2, 2, 4],
    ]
    summary = report.format_summary(Path("r"))
    assert "HCL chose lr=1 to 4" in summary
    assert "HCL has lr=4 on the edge of its grid in 1 of 4 seeds" in summary
    panels.plot_search_axis(axes := Figure().add_subplot(), report.rows[0], "lr")
    chosen_x = [round(line.get_xdata()[0]) for line in axes.lines if line.get_markersize() == 11]
    assert chosen_x == [0, 1, 1, 2] * 2


def test_per_seed_search_without_final_runs_reports_its_choices():
    report = Report([r for r in make_searched_results("baseline", 0.8) if not r.is_final])
    (entry,) = report.frames["table"].to_dict("records")
    assert (entry["status"], entry["lr"], entry["trials"]) == ("searched", 2, 3)


@pytest.mark.parametrize(
    ("options", "tuning", "text", "qualifier", "advice"),
    [
        ({}, "per_seed", "a search per seed", "", "in every seed"),
        ({"log_scale_axes": ()}, "grid", "a grid per seed", " at these settings", "leave lr unset"),
        ({"scope": "shared"}, "shared", "one search", " at these settings", "scope=per_seed"),
        (None, "none", "nothing tuned", " at these settings", "leave lr unset"),
    ],
)
def test_every_output_states_tuning(options, tuning, text, qualifier, advice):
    report = Report(
        [
            result
            for variant, accuracy in {"baseline": 0.8, "hcl": 0.9, "a": 0.9, "b": 0.9}.items()
            for result in (
                make_results_with_predictions(variant, accuracy)
                if options is None
                else make_searched_results(variant, accuracy, **options)
            )
        ]
    )
    report.write(Path("r"))
    table = pd.read_csv("r/table.csv")
    assert (set(table["tuning"]), set(table["verdict"][1:])) == ({tuning}, {"better"})
    plot_differences(axes := Figure().add_subplot(), report.conclusions)
    names = ("table.md", "table.tex", "ranking.md", "ranking.tex", "report.html")
    for output in (
        *(Path("r", name).read_text("utf-8").rpartition("</dl>")[2] for name in names),
        report.format_summary(Path("r")),
        " ".join([axes.get_xlabel(), *(label.get_text() for label in axes.texts)]),
    ):
        assert text in output
        assert ("at these settings" in output) == bool(qualifier)
    assert report.conclusions[0].claim == f"HCL is better than the baseline{qualifier}."
    assert advice in report.conclusions[0].advice
    assert ("Nothing was tuned." in report.headline) == (tuning == "none")


def test_verdict_is_qualified_if_only_one_side_was_tuned():
    baseline = make_results_with_predictions("baseline", 0.8, search_scope="per_seed")
    report = Report(baseline + make_searched_results("hcl", 0.9))
    (line,) = report.tables["table"]
    assert line["Tuning"] == "nothing tuned / a search per seed"
    assert line["Verdict"] == "better at these settings"
    assert "nothing was tuned for Baseline" in report.notes[0]


def test_partial_study_shows_estimate_and_waits_for_seeds():
    report = Report(change_study(make_pair(), seeds=tuple(range(6))))
    (line,), (answer,) = report.tables["table"], report.conclusions
    assert (line["Difference"], line["Verdict"]) == ("+10.00", "waits for seeds")
    assert "waits for the remaining seeds" in answer.claim
    assert answer.evidence == "+10.00 points of accuracy after 4 seeds."
    assert (answer.advice, answer.command) == (
        "Repeat the command to train the remaining seeds.",
        "",
    )


def test_undecided_verdict_names_why_interval_without_zero_is_not_significant():
    (answer,) = Report(change_study(make_pair(SMALL_GAINS), look=2)).conclusions
    assert "not significant at 0.5%, the level of look 2" in answer.evidence
    assert "stricter level of 0.25%" in answer.advice
    others = [result for name in "abcd" for result in make_results_with_predictions(name, 0.8)]
    assert "Holm's correction" in Report(make_pair(SMALL_GAINS) + others).conclusions[0].evidence
    constant_gain = [make_result(v, s, 50 + len(v)) for v in ("baseline", "hcl") for s in (0, 1)]
    assert "sign test" in Report(constant_gain).conclusions[0].evidence


@pytest.mark.parametrize(("look", "expected"), [(1, True), (2, False)])
def test_table_wide_correction_uses_level_of_each_look(look, expected):
    accuracies = [0.82, 0.835, 0.825, 0.84]
    results = [result for budget in "abcde" for result in make_pair(accuracies, budget=budget)]
    table = Report(change_study(results, look=look)).frames["table"].query("variant == 'hcl'")
    assert set(table["verdict"]) == {"better"}
    assert set(table["survives_table"]) == {expected}


def test_variants_with_different_seeds_get_separate_rows():
    results = [make_result("baseline", seed, 50 + seed) for seed in range(4)]
    results += [make_result("hcl", seed, 60) for seed in range(4)]
    results += [make_result("dsn", seed, 55 + seed) for seed in (0, 1, 9)]
    report = Report(results)
    assert report.frames["table"][["setting", "variant", "seeds", "mean"]].to_numpy().tolist() == [
        ["", "baseline", 4, 51.5],
        ["", "hcl", 4, 60],
        ["seeds=[0,1]", "baseline", 2, 50.5],
        ["seeds=[0,1]", "dsn", 2, 55.5],
    ]
    assert report.frames["table"]["difference"].dropna().tolist() == [8.5, 5]
    report.write(Path("r"))
    assert sorted(pd.read_csv("r/runs.csv")["run"]) == sorted(result.run.id for result in results)


def test_control_is_compared_with_method_that_has_more_seeds():
    report = Report(make_pair(0.83) + make_results_with_predictions("placebo", [0.84] * 3))
    assert len(report.rows) == 2
    assert "not measurably less than HCL (+3.00)" in report.controls[0]


def test_report_says_when_interval_counts_groups():
    grouped = change_study(make_pair(), test_groups=pack_classes(np.arange(2000) // 8))
    assert "count 250 test groups, not 2,000 samples" in Report(grouped).notes[0]
    assert "groups" not in Report(make_pair()).notes[0]
