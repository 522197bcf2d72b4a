"""Replayed studies: a search for each seed gives a valid interval, and a shared search does not."""

from importlib import import_module
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.special import ndtri
from support import ROOT, make_setup

from hcl_bench.search.space import Space
from hcl_bench.settings.points import Point
from hcl_bench.study.planner import Planner
from hcl_bench.training.history import ValidationScore
from hcl_bench.training.trainer import Trainer

AXES = {
    "lr": (0.0125, 0.025, 0.05, 0.1, 0.2),
    "weight_decay": (0.0005, 0.001, 0.002, 0.004, 0.008),
}
POINTS = Space(AXES).grid + Space(AXES | {"lam": (0.03, 0.1, 0.3, 1.0, 3.0)}).grid
ROWS = {point: row for row, point in enumerate(POINTS)}
STUDY_COUNT = 1000


@pytest.fixture(scope="module")
def benchmark():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "scripts/benchmarks")
        names = ("score_table", "study_replay", "tuning_procedures")
        return SimpleNamespace(**{name: import_module(name) for name in names})


@pytest.fixture
def setup():
    return make_setup(
        *("budget=standard", "model=mlp", "model.widths=[8,8,8]", "batch_size=32", "epochs=3"),
        "seeds=[0,1,2]",
    )


def make_table(benchmark, seed_counts):
    """Return synthetic replicates whose validation noise is as large as the points' spread."""
    rng, test_count = np.random.default_rng(0), 500
    accuracies = 0.7 + 0.05 * rng.standard_normal(len(POINTS))
    difficulties = rng.standard_normal(test_count)

    def make_replicate():
        validation_accuracy = 2.0 * rng.binomial(50, accuracies)
        noise = rng.standard_normal((len(POINTS), test_count))
        is_correct = 0.95 * difficulties + 0.3 * noise < ndtri(accuracies)[:, None]
        loss = rng.uniform(0.5, 1, len(POINTS))
        return benchmark.score_table.Replicate(ROWS, validation_accuracy, loss, is_correct)

    return [[make_replicate() for _ in range(seed_count)] for seed_count in seed_counts]


@pytest.mark.slow
def test_per_seed_search_covers_and_shared_search_does_not(benchmark, setup):
    table = make_table(benchmark, [8] + [1] * 59)
    procedures, replay = benchmark.tuning_procedures.PROCEDURES, benchmark.study_replay
    per_seed = replay.replay_studies(procedures["per seed (default)"], setup, table, STUDY_COUNT)
    assert per_seed.coverage >= 0.93 and per_seed.false_verdict_rate <= 0.06
    for name in ("shared", "shared, with confirmation"):
        shared = replay.replay_studies(procedures[name], setup, table, STUDY_COUNT // 5)
        assert shared.coverage < 0.8 and shared.false_verdict_rate > 0.2


def test_default_procedure_matches_the_planner(benchmark, setup):
    replicates = [split[0] for split in make_table(benchmark, [1, 1, 1])]
    for variant in setup.variants.values():
        vars(variant.space)["is_valid"] = ROWS.__contains__  # Space is frozen

    def find_record(task):
        replicate, row = replicates[task.trial.seed], ROWS[task.trial.point]
        accuracy, loss = replicate.validation_accuracy[row], replicate.validation_loss[row]
        return SimpleNamespace(validation_score=ValidationScore(accuracy, -loss))

    plan = Planner(setup).make_plan(find_record)
    procedure = benchmark.tuning_procedures.PROCEDURES["per seed (default)"]
    tunings = [procedure.tune_variants(setup, [replicate]) for replicate in replicates]
    for variant in plan.study.variants:
        assert variant.choices_by_seed == list(enumerate(t.points[variant.name] for t in tunings))
    assert len({task.run.id for task in plan.tasks}) == sum(t.run_count for t in tunings)


def test_score_table_matches_the_trainer(benchmark, setup, tmp_path):
    points = {
        "baseline": Point(lr=0.2, weight_decay=0.008),
        "hcl": Point(lr=0.4, weight_decay=0.002, lam=10.0),  # its gradients are clipped
    }
    replicate = benchmark.score_table.load_replicate(setup, [*points.values()], 1, 2, tmp_path)
    splits = setup.workload.get_splits(validation_seed=1)
    ((test_inputs, test_labels),) = splits.test.iterate_batches(len(splits.test))
    for row, (name, point) in enumerate(points.items()):
        config = setup.variants[name].get_config(point)
        network = setup.workload.build_network(config, seed=2)
        trainer = Trainer(network, splits, config.recipe, seed=2)
        while not trainer.is_finished:
            list(trainer.iterate_launches())
            trainer.finish_epoch()
        expected = trainer.state.main.history[-1].get_validation_score("output")
        assert replicate.validation_accuracy[row] == pytest.approx(expected.percent)
        assert -replicate.validation_loss[row] == pytest.approx(expected.negative_loss, rel=1e-4)
        is_correct = network.backbone(test_inputs).argmax(1) == test_labels
        assert replicate.is_correct[row].tolist() == is_correct.tolist()
