from types import SimpleNamespace

import numpy as np
import pytest
from support import PINNED, make_setup

from hcl_bench.report.building import Report
from hcl_bench.study.comparison import Comparison
from hcl_bench.study.planner import Planner
from hcl_bench.training.history import ValidationScore

TUNED = ("budget=quick", "model=mlp", "model.widths=[16,16]", "epochs=6", "seeds=[0,1]")


def test_shared_search_matches_its_plan_and_serves_all_seeds():
    comparison = Comparison(
        make_setup(*TUNED, "search_epochs=2", "search_scope=shared", "batch_size=16")
    )
    plan, results = comparison.make_plan(), comparison.carry_out()
    min_run_count = len(plan.tasks + plan.expected_tasks)
    assert min_run_count <= len(results) <= min_run_count + len(plan.possible_tasks)
    lengths = {(r.trial.stage, r.run.seed, r.run.recipe.epochs) for r in results}
    assert lengths == {("search", 1000, 2), ("final", 0, 6), ("final", 1, 6)}
    assert all(result.is_selected for result in results if result.is_final)
    assert {result.run.data.validation_seed for result in results} == {None}
    report = Report(results)
    assert "edge" not in "".join(report.notes)
    assert "at these settings" in report.headline


def test_each_seed_and_variant_has_an_independent_search_from_the_same_start():
    setup = make_setup(*TUNED)
    start = setup.variants["baseline"].space.center

    def get_fake_record(task):
        point, seed = task.trial.point, task.trial.seed
        lr, decay = (np.log2(point[name] / start[name]) for name in ("lr", "weight_decay"))
        percent = 90 - 9 * (lr - seed - 1) ** 2 - (decay - 2 * (task.variant == "hcl")) ** 2
        return SimpleNamespace(validation_score=ValidationScore(percent, 0.0))

    baseline, hcl = Planner(setup).make_plan(get_fake_record).study.variants
    for seed, lr in enumerate([2 * start["lr"], 4 * start["lr"]]):
        assert dict(baseline.choices_by_seed)[seed] == start | {"lr": lr}
        assert next(t.point for t in hcl.trials if t.seed == seed) == start | {"lam": 0.3}
        assert dict(hcl.choices_by_seed)[seed]["weight_decay"] == 4 * start["weight_decay"]


@pytest.mark.parametrize("overrides", [(), ("search_epochs=34",)])
def test_each_value_of_an_epochs_grid_is_tried(overrides):
    grid = (
        "budget=standard",
        "lr=0.1",
        "+grid.epochs=[50,100]",
        "variants=[baseline]",
        "seeds=[0]",
    )
    tasks = Comparison(make_setup(*grid, "model=mlp", *overrides)).make_plan().tasks
    assert [task.run.recipe.epochs for task in tasks] == [50, 100]


@pytest.mark.parametrize(
    ("overrides", "log_scale_axes", "explicit_axes"),
    [
        ("", "lr weight_decay lam", ""),
        ("protocol=paper", "lr lam", "lam_profile"),
        ("protocol=paper lr=0.1", "", "lr lam lam_profile"),
        ("protocol=paper lam_profile=constant", "lr lam", ""),
        ("protocol=paper lam=[1,2,3]", "lr", "lam"),
        ("protocol=paper heads.layers=[conv1]", "lr lam", ""),
        ("weight_decay=0 lam=1", "lr", "lam"),
        ("grid.weight_decay=[0,1e-3]", "lr lam", "weight_decay"),
        ("lr=0.1", "", "lr lam"),
        ("grid.lr=[0.1,1] grid.weight_decay=[0,1]", "", "lr weight_decay lam"),
        ("budget=paper", "lr lam", "lam_profile"),
        ("budget=paper protocol=tuned", "lr weight_decay lam", ""),
    ],
)
def test_overrides_determine_search_axes(overrides, log_scale_axes, explicit_axes):
    space = make_setup("budget=quick", *overrides.split()).variants["hcl"].space
    assert space.log_scale_axes == tuple(log_scale_axes.split())
    assert set(space.axes) - set(space.log_scale_axes) == set(explicit_axes.split())


def test_single_point_grid_skips_search():
    tasks = Comparison(make_setup(*PINNED)).make_plan().tasks
    assert [task.trial.stage for task in tasks] == ["final"] * 2


def test_variant_settings_override_study_settings():
    fields = "targets:[fine],kind:pooled,weight_decay:0.5,lam:2,grid:{momentum:[0,0.5]}"
    definition = f"+variant.custom={{{fields}}}"
    setup = make_setup(*PINNED, definition, "variants=[hcl,custom]", "grid.weight_decay=[0.1,0.2]")
    actual = [
        (r.heads[0].kind, r.method.hyperparameters["lam"], r.recipe.weight_decay, r.recipe.momentum)
        for r in (task.run for task in Comparison(setup).make_plan().tasks)
    ]
    assert actual == [
        (setup.workload.settings.heads.kind, 0.3, 0.1, 0.9),
        (setup.workload.settings.heads.kind, 0.3, 0.2, 0.9),
        ("pooled", 2, 0.5, 0),
        ("pooled", 2, 0.5, 0.5),
    ]


def test_alpha_grid_does_not_affect_fixed_regimes():
    options = ("variants=[final_only,simultaneous]", "+grid.branches.alpha=[0.2,0.7]")
    tasks = Comparison(make_setup(*PINNED, *options)).make_plan().tasks
    assert [task.run.heads[0].later_gradient_scale for task in tasks] == [1, 0.2, 0.7]
