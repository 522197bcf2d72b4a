"""Trials that train as one stacked model, against the same trials trained alone."""

import gc
import shutil
import weakref

import pytest
from support import run_interrupted_study, run_tiny_study
from torch import nn

from hcl_bench.training import stacked_step
from hcl_bench.training.stacked_step import StackedStep

MLP = ("model=mlp", "model.widths=[8,8,8]", "dataset.image_size=8", "batch_size=32", "epochs=3")
SEARCH = (*MLP, "seeds=[0]", "variants=[hcl]", "search_only=true", "workers=1", "threads=1")
GRID = (*SEARCH, "grid.lr=[0.02,0.1]", "grid.lam=[0.1,1]", "grid.weight_decay=[0,0.01]")
LENET_SEARCH = ("model=lenet5", "dataset.image_size=12", "epochs=2", *SEARCH[len(MLP) :])


def make_normalized_mlp(num_classes):
    layers = [nn.Flatten(), nn.Linear(64, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.2)]
    return nn.Sequential(*layers, nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, num_classes))


class CustomTanh(nn.Tanh):
    pass


def make_custom_mlp(num_classes):
    return make_normalized_mlp(num_classes).insert(2, CustomTanh())


@pytest.fixture
def stack_sizes(monkeypatch):
    """The number of training runs in each stacked epoch that finished without an exception."""
    sizes, enqueue_steps = [], StackedStep.enqueue_steps

    def record_size(self, batches, schedules):
        enqueue_steps(self, batches, schedules)
        sizes.append(len(schedules))

    monkeypatch.setattr(StackedStep, "enqueue_steps", record_size)
    return sizes


@pytest.fixture
def traced_functions(monkeypatch):
    """A weak reference to each traced graph. Stacks are traced however short their runs are."""
    references, trace_operators = [], stacked_step.trace_operators

    def record_graph(function, *arguments):
        graph = trace_operators(function, *arguments)
        references.append(weakref.ref(graph))
        return graph

    monkeypatch.setattr(stacked_step, "MIN_TRACED_STEPS", 0)
    monkeypatch.setattr(stacked_step, "trace_operators", record_graph)
    return references


def get_histories(results):
    return {result.run.id: result.record.history for result in results}


def assert_histories_are_close(results, expected_results):
    expected = get_histories(expected_results)
    assert get_histories(results).keys() == expected.keys()
    for run_id, history in get_histories(results).items():
        for epoch, expected_epoch in zip(history, expected[run_id], strict=True):
            assert epoch.train_loss == pytest.approx(expected_epoch.train_loss, rel=1e-4)
            assert epoch.val_loss == pytest.approx(expected_epoch.val_loss, rel=1e-4)


@pytest.mark.parametrize(
    "overrides",
    [
        "clip_norm=0.1",
        "optimizer=adamw grid.lr=[1e-3,3e-3] class_weights=balanced label_smoothing=0.1",
        "variants=[self_distillation] augment=true",
        "~model.widths model._target_=normalized_mlp.make_normalized_mlp",
    ],
)
def test_stacked_trials_match_separate_ones(overrides, stack_sizes, monkeypatch, tmp_path):
    shutil.copy(__file__, "normalized_mlp.py")
    monkeypatch.syspath_prepend(tmp_path)
    stacked = run_tiny_study(*GRID, *overrides.split())
    assert stack_sizes == [8] * 3
    separate = run_tiny_study(*GRID, *overrides.split(), "stack_trials=false", "output_dir=alone")
    assert stack_sizes == [8] * 3
    assert_histories_are_close(stacked, separate)


@pytest.mark.parametrize(
    ("overrides", "trace_count"),
    [
        ("variants=[hcl_decay]", 1),
        ("class_weights=balanced label_smoothing=0.1", 1),
        ("~model.widths model._target_=normalized_mlp.make_normalized_mlp", 1),
        ("~model.widths model._target_=normalized_mlp.make_custom_mlp", 0),
    ],
)
def test_traced_trials_match_separate_ones(
    overrides, trace_count, traced_functions, stack_sizes, monkeypatch, tmp_path
):
    shutil.copy(__file__, "normalized_mlp.py")
    monkeypatch.syspath_prepend(tmp_path)
    options = (*SEARCH, "lr=0.1", "grid.lam=[0.1,1]", *overrides.split())
    stacked = run_tiny_study(*options)
    assert (stack_sizes, len(traced_functions)) == ([2] * 3, trace_count)
    separate = run_tiny_study(*options, "stack_trials=false", "output_dir=alone")
    assert_histories_are_close(stacked, separate)
    gc.collect()
    assert not any(reference() for reference in traced_functions)


def test_stacked_lenet5_trials_match_separate_ones(stack_sizes):
    options = (*LENET_SEARCH, "grid.lr=[0.02,0.1]", "lam=0.3")
    stacked = run_tiny_study(*options)
    assert stack_sizes == [2, 2]
    separate = run_tiny_study(*options, "stack_trials=false", "output_dir=alone")
    assert_histories_are_close(stacked, separate)


@pytest.mark.slow
def test_traced_lenet5_resumes_bit_for_bit(monkeypatch, stack_sizes, traced_functions):
    options = (*LENET_SEARCH, "grid.lr=[0.02,0.1]", "lam=0.3")
    run_interrupted_study(monkeypatch, 1, *options)
    resumed = run_tiny_study(*options)
    assert (stack_sizes, len(traced_functions)) == ([2, 1, 2], 2)
    assert get_histories(resumed) == get_histories(run_tiny_study(*options, "output_dir=whole"))
    assert_histories_are_close(
        resumed, run_tiny_study(*options, "stack_trials=false", "output_dir=alone")
    )


@pytest.mark.parametrize("override", ["patience=1", "model.pooling=average"])
def test_lenet5_trials_train_alone_where_stacking_is_slower(override, stack_sizes):
    assert len(run_tiny_study(*LENET_SEARCH, "grid.lr=[0.02,0.1]", "lam=0.3", override)) == 2
    assert not stack_sizes


@pytest.mark.parametrize("min_traced_steps", [0, 10**6])
def test_divergence_of_one_trial_changes_no_digit_of_the_others(
    min_traced_steps, stack_sizes, monkeypatch
):
    monkeypatch.setattr(stacked_step, "MIN_TRACED_STEPS", min_traced_steps)

    def run_grid(last_lr):
        overrides = (f"grid.lr=[0.02,0.1,{last_lr}]", "clip_norm=null", f"output_dir=to{last_lr}")
        return run_tiny_study(*SEARCH, *overrides)

    diverging, converging = run_grid("1e30"), run_grid("0.2")
    assert [result.record.status for result in diverging] == ["done", "done", "diverged"]
    assert stack_sizes == [3, 2, 2, 3, 3, 3]
    assert get_histories(diverging[:2]) == get_histories(converging[:2])


def test_each_trial_stops_early_by_itself():
    options = (*SEARCH, "grid.lr=[1e-12,0.05,0.1]", "epochs=6", "patience=2")
    stacked = run_tiny_study(*options)
    assert len({len(history) for history in get_histories(stacked).values()}) > 1
    assert_histories_are_close(
        stacked, run_tiny_study(*options, "stack_trials=false", "output_dir=a")
    )


def test_stack_killed_between_two_checkpoints_resumes_bit_for_bit(monkeypatch, stack_sizes):
    run_interrupted_study(monkeypatch, 8 + 3, *GRID)
    resumed = run_tiny_study(*GRID)
    assert stack_sizes == [8, 8, 5, 8]
    assert get_histories(resumed) == get_histories(run_tiny_study(*GRID, "output_dir=whole"))


def test_method_that_needs_a_python_float_trains_each_trial_alone(stack_sizes):
    results = run_tiny_study(*SEARCH, "lr=0.1", "variants=[label_smoothing]")
    assert [result.record.status for result in results] == ["done"] * 3
    assert not stack_sizes
