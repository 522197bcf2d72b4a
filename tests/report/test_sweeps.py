"""Row labels and gain curves of sweeps."""

from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
from matplotlib.figure import Figure
from speedups import skip_figures
from support import make_result

from hcl_bench.report.building import Report
from hcl_bench.report.gain_curves import find_gain_curves
from hcl_bench.report.gain_plot import list_gain_panels


@pytest.fixture(autouse=True)
def skip_figure_files(monkeypatch):
    skip_figures(monkeypatch.setattr)


def make_sweep_point(gain, **changes):
    return [
        make_result(variant, seed, 50 + (gain + seed - 1) * (variant == "hcl"), **changes)
        for variant in ("baseline", "hcl")
        for seed in range(3)
    ]


def make_epoch_sweep(**recipe):
    return [
        result
        for epochs, decay in ((96, 0.00063), (6, 0.0025), (24, 0.00125))
        for result in make_sweep_point(
            epochs / 6,
            recipe={"epochs": epochs, "weight_decay": decay} | recipe,
            search_epochs=epochs,
        )
    ]


def test_table_shows_setting_that_follows_from_swept_one():
    table = Report(make_epoch_sweep()).tables["table"]
    assert [(line["Model"], line["Other settings"]) for line in table] == [
        ("LeNet-5, epochs=6", "weight_decay=0.0025"),
        ("LeNet-5, epochs=24", "weight_decay=0.00125"),
        ("LeNet-5, epochs=96", "weight_decay=0.00063"),
    ]


def test_omitted_recipe_setting_is_labeled_with_its_default():
    results = make_sweep_point(1) + make_sweep_point(1, recipe={"decay_after_warm_up": True})
    labels = [row.setting for row in Report(results).rows]
    assert labels == ["decay_after_warm_up=false", "decay_after_warm_up=true"]


def test_omitted_model_argument_is_not_labeled_as_tuned():
    results = [make_result("baseline", seed) for seed in (0, 1)]
    results[1].study.conditions.model.arguments["width"] = 8
    assert {row.setting for row in Report(results).rows} == {"model.width=default", "model.width=8"}


def test_train_size_sweep_has_override_as_label_and_gives_curve():
    report = Report(
        [r for size in (200, 600) for r in make_sweep_point(1, dataset={"train_size": size})]
    )
    assert [row.setting for row in report.rows] == ["train_size=200", "train_size=600"]
    (curve,) = find_gain_curves(report.conclusions)
    assert (curve.setting, list(curve.points), curve.followers) == ("train_size", [200, 600], [])


def test_gain_curve_csv_has_differences_of_table_and_names_followers():
    Report(make_epoch_sweep()).write(Path("r"))
    curve, table = (
        pd.read_csv("r/gain_curve.csv"),
        pd.read_csv("r/table.csv").dropna(subset="ci_low"),
    )
    assert set(curve["condition"]) == {"epochs"}
    assert curve[["value", "difference"]].to_numpy().tolist() == [[6, 1], [24, 4], [96, 16]]
    assert curve["ci_low"].tolist() == table["ci_low"].tolist()
    assert curve["followers"][0] == "weight_decay=0.0025"


def test_second_swept_setting_gives_line_per_value():
    report = Report(make_epoch_sweep(batch_size=8) + make_epoch_sweep(batch_size=16))
    ((title, draw),) = list_gain_panels(find_gain_curves(report.conclusions))
    draw(axes := Figure().add_subplot())
    assert title == "CIFAR-10, LeNet-5: HCL"
    assert axes.get_legend_handles_labels()[1] == [" batch_size=8", " batch_size=16"]
    assert axes.lines[0].get_xydata().tolist() == [[6, 1], [24, 4], [96, 16]]
    assert axes.get_xlabel().startswith("epochs (with it changes weight_decay)")


@pytest.mark.parametrize("change", [{"budget": "smoke"}, {"recipe": {"decay_after_warm_up": True}}])
def test_non_numeric_sweep_gives_no_gain_curve(change):
    Report(make_sweep_point(1) + make_sweep_point(2, **change)).write(Path("r"))
    assert not Path("r/gain_curve.csv").exists()


def test_gain_panels_of_two_variants_share_y_range():
    results = make_epoch_sweep(batch_size=8) + make_epoch_sweep(batch_size=16)
    results += [
        replace(result, variant_record=replace(result.variant_record, name="dsn"))
        for result in results
        if result.variant == "baseline"
    ]
    limits = []
    for _, draw in list_gain_panels(find_gain_curves(Report(results).conclusions)):
        draw(axes := Figure().add_subplot())
        limits.append(axes.get_ylim())
    assert len(limits) == 2 and limits[0] == pytest.approx(limits[1])
