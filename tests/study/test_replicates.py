"""Studies in which each seed has its own validation split and search."""

from pathlib import Path

import numpy as np
import pytest
import torch
from support import get_run_directory, make_setup, run_tiny_study

from hcl_bench import load_run
from hcl_bench.execution import executor
from hcl_bench.report.building import Report
from hcl_bench.storage.checkpoints import load_final_weights
from hcl_bench.storage.study_store import read_results

MLP = ("model=mlp", "model.widths=[8,8]", "dataset.image_size=8", "batch_size=32", "epochs=4")
GRID = (*MLP, "grid.lr=[0.01,0.1,0.3]", "workers=1", "threads=1")


def get_samples(split):
    pairs = zip(split.inputs.numpy(), split.labels.tolist(), strict=True)
    return sorted((image.tobytes(), label) for image, label in pairs)


def test_replicate_splits_partition_the_same_samples_differently():
    workload = make_setup(*MLP).workload
    fixed, *replicates = (workload.get_splits(seed) for seed in (None, 0, 1))
    pool = sorted(get_samples(fixed.train) + get_samples(fixed.validation))
    for splits in replicates:
        assert sorted(get_samples(splits.train) + get_samples(splits.validation)) == pool
        assert torch.equal(splits.validation.labels.bincount(), fixed.validation.labels.bincount())
        assert get_samples(splits.test) == get_samples(fixed.test)
    assert get_samples(replicates[0].validation) != get_samples(replicates[1].validation)


def test_best_trial_is_reported_without_retraining_and_only_it_keeps_weights(monkeypatch):
    trained, session_class = [], executor.RunSession
    monkeypatch.setattr(executor, "RunSession", lambda *a: trained.append(a) or session_class(*a))
    results = run_tiny_study(*GRID)
    finals = [result for result in results if result.is_final]
    assert (len(trained), len(finals)) == (2 * 2 * 3, 2 * 2)
    for final in finals:
        trials = [r for r in results if (r.variant, r.run.seed) == (final.variant, final.run.seed)]
        assert final.run == max(trials, key=lambda trial: trial.record.validation_score).run
        assert final.run.data.validation_seed == final.run.seed
    with_weights = {path.parent for path in Path("outputs").glob("runs/*/weights.pt")}
    assert with_weights == set(map(get_run_directory, finals))
    evaluated_ids = {r.run.id for r in read_results(Path("outputs")) if r.record.measurements}
    assert evaluated_ids == {final.run.id for final in finals}

    test = make_setup(*GRID).workload.dataset.test
    predicted = load_run(get_run_directory(finals[0])).logits(test.inputs).argmax(dim=1)
    assert predicted.tolist() == finals[0].get_classes()[1].tolist()
    first, *_, last = (load_final_weights(get_run_directory(r)).trained_on for r in finals)
    assert len(first) == len(last) and not torch.equal(first, last)


def test_validation_split_of_the_user_is_not_redrawn():
    x, y = np.random.default_rng(0).normal(size=(90, 3)), np.arange(90) % 2
    np.savez("own.npz", x=x[:60], y=y[:60], x_val=x[60:], y_val=y[60:])
    results = run_tiny_study(*GRID, "dataset=custom", "dataset.path=own.npz", "variants=[baseline]")
    assert {(r.run.seed, r.run.data.validation_seed) for r in results} == {(0, None), (1, None)}


def test_replicate_without_a_usable_trial_is_unstable():
    options = (*MLP, "grid.lr=[1e7,1e8]", "clip_norm=null")
    (conclusion,) = Report(run_tiny_study(*options)).conclusions
    assert conclusion.test_result.verdict == "unstable"


def test_stopped_study_has_estimates_but_no_verdict():
    options = (*GRID, "epochs=10")
    assert Report(run_tiny_study(*options)).conclusions[0].test_result.verdict
    stopped = run_tiny_study(*options, "seeds=[0,1,2]", "max_minutes=1e-6")
    result = Report(stopped).conclusions[0].test_result
    assert (result.verdict, result.interval, result.difference.pairs) == ("", None, 2)


def test_added_seeds_count_as_further_looks():
    def get_look(seeds):
        return run_tiny_study(*MLP, "lr=0.1", "lam=1", f"seeds={seeds}")[0].study.look

    seed_lists = ["[0]", "[0,1]", "[0,1,2]", "[0,1,2,3]", "[0,1,2]", "[0,1]"]
    assert list(map(get_look, seed_lists)) == [1, 1, 2, 3, 2, 1]


@pytest.mark.parametrize("train_size", [200, 600])
def test_train_size_leaves_the_validation_split_unchanged(train_size):
    full, subset = (
        make_setup(
            *MLP, f"train_size={size}", "train_size_includes_validation=null"
        ).workload.dataset
        for size in (99999, train_size)
    )
    assert len(subset.train) == train_size
    assert np.array_equal(subset.validation.inputs, full.validation.inputs)
