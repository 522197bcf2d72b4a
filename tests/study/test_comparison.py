from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import PINNED, run_tiny_study

from hcl_bench.execution import executor
from hcl_bench.report.building import Report
from hcl_bench.storage.study_store import read_results


def test_shared_search_uses_separate_seed_and_reports_best_point():
    results = run_tiny_study(
        "model=mlp",
        "grid.lr=[1e-5,0.05,1e6]",
        "grid.lam=[0.1,1]",
        "epochs=12",
        "search_scope=shared",
    )
    for variant, point_count in (("baseline", 3), ("hcl", 6)):
        variant_results = [result for result in results if result.variant == variant]
        search, finals = variant_results[:point_count], variant_results[point_count:]
        assert {(r.trial.stage, r.run.seed, r.get_accuracy()) for r in search} == {
            ("search", 1000, None)
        }
        assert {r.record.status for r in search if r.run.recipe.lr == 1e6} == {"diverged"}
        best = max(
            (r for r in search if r.record.is_done), key=lambda r: r.record.validation_score
        ).trial.point
        assert best["lr"] == 0.05
        assert [(r.trial.point, r.run.seed) for r in finals] == [(best, 0), (best, 1)]


def test_selection_is_independent_of_test_labels():
    rng, labels, studies = np.random.default_rng(0), np.arange(200) % 4, []
    features = rng.normal(size=(200, 4)) + 3 * np.eye(4)[labels]
    for test_labels in (labels[:80], rng.permutation(labels[:80])):
        train = {"x_train": features[80:], "y_train": labels[80:]}
        np.savez("custom.npz", **train, x_test=features[:80], y_test=test_labels)
        output = f"output_dir={len(studies)}"
        studies.append(
            run_tiny_study(
                output, "model=mlp", "dataset=custom", "dataset.path=custom.npz", "epochs=6"
            )
        )

    def get_selections(result):
        thresholds = result.measurement and [
            point.threshold for point in result.measured.early_exit
        ]
        return result.trial, result.record.history, result.record.best_epoch, thresholds

    assert [*map(get_selections, studies[0])] == [*map(get_selections, studies[1])]
    assert studies[0][-1].measured.test_acc != studies[1][-1].measured.test_acc


def test_grid_over_any_setting_selects_best_point_per_variant():
    options = (
        "grid.weight_decay=[0,1e-3,10]",
        "+grid.heads.kind=[plain,scaled]",
        "epochs=20",
        "model.widths=[32,32]",
        "batch_size=32",
    )
    results = run_tiny_study(*PINNED, "model=mlp", *options)
    Report(read_results(Path("outputs"))).write(Path("r"))
    table, runs = pd.read_csv("r/table.csv"), pd.read_csv("r/runs.csv")
    assert table["variant"].tolist() == ["baseline", "hcl"]
    assert table["difference"].notna().tolist() == [False, True]
    assert runs.groupby("variant")["run"].nunique().tolist() == [3, 3 * 2]
    for row in table.itertuples():
        search = [r for r in results if r.variant == row.variant and not r.is_final]
        best = max(search, key=lambda result: result.record.validation_score)
        assert row.weight_decay == best.run.recipe.weight_decay < 10
    assert table["kind"][1] == best.run.heads[0].kind == results[-1].run.heads[0].kind


@pytest.mark.figures
def test_search_only_skips_test_evaluation(monkeypatch):
    monkeypatch.setattr(executor, "evaluate_run", None)
    results = run_tiny_study("model=mlp", "search_only=true")
    report = Report(results)
    report.write(Path("r"))
    assert [(r.trial.stage, r.record.status) for r in results] == [("search", "done")] * 8
    assert pd.read_csv("r/table.csv")["lr"].notna().all()
    assert not report.problems
    assert Path("r/search_digits.png").exists()


def test_report_uses_point_selected_by_study():
    results = run_tiny_study("model=mlp", "variants=[baseline]", "seeds=[0]", "search_scope=shared")
    (other,) = {result.trial.point for result in results} - {results[0].variant_record.choice}
    variant_record = replace(results[0].variant_record, choice=other)
    (row,) = Report([replace(result, variant_record=variant_record) for result in results]).rows
    assert row.cells[0].point == other
