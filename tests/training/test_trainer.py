import copy
import json
from dataclasses import replace

import pytest
import torch
from support import (
    FORMAT1_RECIPE,
    PINNED,
    ROOT,
    are_tensors_equal,
    build_network,
    load_stored_weights,
    make_setup,
    run_interrupted_study,
    run_tiny_study,
    take_steps,
)
from torch.nn.functional import cross_entropy

from hcl_bench.settings.schema import Recipe
from hcl_bench.training.predictions import predict_split
from hcl_bench.training.train_step import TrainStep
from hcl_bench.training.trainer import Trainer

RECIPE = Recipe(lr=0.03, epochs=2, batch_size=64, weight_decay=1e-3)
SMALL_RESNET = ("model=resnet18", "model.width=8", "dataset.image_size=8", "train_size=40")
HISTORIES = json.loads((ROOT / "tests/stored/histories.json").read_text())


def build_network_and_splits(variant, *overrides):
    setup = make_setup(f"variants=[{variant}]", *overrides)
    return build_network(setup, variant), setup.workload.get_splits()


def train_network(network, data, recipe):
    trainer = Trainer(network, data, recipe, seed=0)
    run_epochs(trainer)
    if not trainer.state.has_diverged:
        trainer.load_best_weights()
    return trainer.state.main


def run_epochs(*trainers):
    while active := [trainer for trainer in trainers if not trainer.is_finished]:
        for trainer in active:
            list(trainer.iterate_launches())
        for trainer in active:
            trainer.finish_epoch()


def test_interleaved_trainers_match_separate_ones_and_leave_global_generator_unchanged():
    setup = make_setup("variants=[auxiliary]", "model=mlp")  # its heads have dropout

    def make_trainers():
        networks = [build_network(setup, "auxiliary", seed) for seed in (0, 1)]
        return [
            Trainer(n, setup.workload.get_splits(), RECIPE, seed) for seed, n in enumerate(networks)
        ]

    global_state = torch.get_rng_state()
    interleaved, separate = make_trainers(), make_trainers()
    run_epochs(*interleaved)
    assert torch.equal(torch.get_rng_state(), global_state)
    for trainer, expected in zip(interleaved, separate, strict=True):
        torch.rand(1)
        run_epochs(expected)
        assert are_tensors_equal(trainer.network.state_dict(), expected.network.state_dict())


@pytest.mark.parametrize("name", HISTORIES)
def test_training_matches_stored_histories(name):
    """The tolerances allow for rounding differences between CPUs."""
    overrides = HISTORIES[name]["overrides"]
    decay = 1e-4 if "resnet18" in overrides else 0 if "mlp" in overrides else 3e-3
    options = (*PINNED, "epochs=3", "batch_size=32", "precision=float32", f"weight_decay={decay}")
    if "model=hinton" in overrides:
        options += ("+model.divide_alpha=true",)
    (result,) = run_tiny_study(*FORMAT1_RECIPE, *options, *overrides.split())
    history = result.record.history + result.record.closing_history
    tolerance = 0.05 if name == "resnet18" else 1e-3  # batch normalization amplifies rounding
    for epoch, expected in zip(history, HISTORIES[name]["train_loss"], strict=True):
        assert epoch.train_loss == pytest.approx(expected, rel=tolerance)


def test_step_matches_torch_sgd_with_momentum():
    network, data = build_network_and_splits("hcl", "heads.kind=plain")
    reference = copy.deepcopy(network).to(memory_format=torch.contiguous_format)
    train_step, rates = TrainStep(network, data.train, RECIPE), [0.03, 0.02, 0.01]
    batches = train_step.sample_batches(seed=[0])
    take_steps(train_step, rates)

    optimizer = torch.optim.SGD(
        reference.parameters(), momentum=0.9, weight_decay=1e-3, foreach=False
    )
    for indices, rate in zip(batches, rates, strict=True):
        inputs, labels = data.train.get_batch(indices)
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        reference.loss(reference(inputs), labels).backward()
        optimizer.step()
    torch.testing.assert_close(network.state_dict(), reference.state_dict())


def test_bfloat16_approximates_float32_and_keeps_float32_weights():
    losses = {}
    for precision in ("float32", "bfloat16"):
        network, data = build_network_and_splits("hcl", f"precision={precision}", "model=mlp")
        losses[precision] = train_network(network, data, RECIPE).history[-1].train_loss
        assert {weight.dtype for weight in network.parameters()} == {torch.float32}
    assert losses["bfloat16"] == pytest.approx(losses["float32"], rel=0.01)
    assert losses["bfloat16"] != losses["float32"]


@pytest.mark.parametrize(
    "model", [(), ("model=hinton", "model.dropout=true", "dataset.image_size=8"), SMALL_RESNET]
)
def test_zero_lambda_matches_baseline_exactly(model):
    baseline, hcl = run_tiny_study(*PINNED, *model, "lam=0", "augment=true", "epochs=2")
    assert are_tensors_equal(load_stored_weights(baseline), load_stored_weights(hcl))
    assert (baseline.record.val_acc, baseline.get_accuracy()) == (
        hcl.record.val_acc,
        hcl.get_accuracy(),
    )


def test_same_seed_is_reproducible_and_other_seed_differs():
    first, other = run_tiny_study(*PINNED, "variants=[hcl]", "seeds=[0,1]")
    # Use two seeds here too: a single run would get more threads, which changes the rounding.
    repeated, _ = run_tiny_study(*PINNED, "variants=[hcl]", "seeds=[0,2]", "output_dir=repeated")
    assert (first.record.history, first.measured) == (repeated.record.history, repeated.measured)
    assert are_tensors_equal(load_stored_weights(first), load_stored_weights(repeated, "repeated"))
    assert first.record.history != other.record.history


def test_batch_norm_handles_remainder_of_one_sample():
    network, data = build_network_and_splits("hcl", *SMALL_RESNET)  # the last feature maps are 1×1
    state = train_network(network, data, replace(RECIPE, epochs=1, batch_size=len(data.train) - 1))
    assert (len(state.history), state.diverged) == (1, False)


def test_early_stopping_restores_best_weights():
    network, data = build_network_and_splits("baseline", "model=mlp")
    recipe = replace(RECIPE, lr=0.1, epochs=200, patience=3, schedule="constant")
    state = train_network(network, data, recipe)
    best = state.history[state.best_epoch]
    assert len(state.history) == state.best_epoch + 4 < 200
    assert best.val_acc["output"] == max(epoch.val_acc["output"] for epoch in state.history)
    assert predict_split(network, data.validation, 64).loss == best.val_loss


@pytest.mark.parametrize(("schedule", "expected_epochs"), [("constant", 1 + 2), ("step", 12 + 2)])
def test_early_stopping_counts_patience_from_last_rate_drop(schedule, expected_epochs):
    network, data = build_network_and_splits("baseline", "model=mlp", "model.widths=[8,8]")
    # At this rate no epoch improves on the first.
    recipe = replace(RECIPE, lr=1e-30, epochs=16, patience=2, schedule=schedule)
    state = train_network(network, data, recipe)
    assert (state.best_epoch, len(state.history)) == (0, expected_epochs)


@pytest.mark.parametrize("batch_size", [64, 1000])
def test_divergence_stops_training_after_first_epoch(batch_size):
    state = train_network(
        *build_network_and_splits("hcl"), replace(RECIPE, lr=1e6, epochs=50, batch_size=batch_size)
    )
    assert state.diverged
    assert len(state.history) == 1


def find_changed_layers(before, after):
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    return {name.removeprefix("backbone.").split(".")[0] for name in changed}


def test_hidden_only_does_not_update_later_layers():
    network, data = build_network_and_splits(
        "hidden_only", *SMALL_RESNET, "branches.layers=[block1]"
    )
    before = copy.deepcopy(network.state_dict())
    train_network(network, data, replace(RECIPE, closing_epochs=1))
    assert find_changed_layers(before, network.state_dict()) == {"stem", "block1", "classifiers"}


def test_final_only_backbone_matches_baseline():
    baseline, branched = run_tiny_study(*PINNED, "model=mlp", "variants=[baseline,final_only]")
    assert are_tensors_equal(load_stored_weights(baseline), load_stored_weights(branched))


def test_closing_phase_updates_only_branch():
    weights = []
    for closing_epochs in (0, 2):
        network, data = build_network_and_splits("simultaneous", *SMALL_RESNET)
        train_network(network, data, replace(RECIPE, closing_epochs=closing_epochs))
        weights.append(network.state_dict())
    assert find_changed_layers(*weights) == {"classifiers"}


def test_step_clips_backbone_and_each_head_separately():
    network, data = build_network_and_splits("hcl")
    train_step = TrainStep(network, data.train, Recipe(clip_norm=1e-3))
    take_steps(train_step, [0.1])
    momenta = dict(zip(network.parameters(), train_step.get_optimizer_state(), strict=True))
    for module in (network.backbone, *network.classifiers):
        gradient = torch.cat([momenta[p]["momentum_buffer"].flatten() for p in module.parameters()])
        assert gradient.norm() == pytest.approx(1e-3, rel=1e-3)


def test_step_matches_torch_adamw_with_smoothing_and_class_weights():
    network, data = build_network_and_splits("hcl", "heads.kind=plain", "model=mlp")
    reference, rates = copy.deepcopy(network), [3e-3, 2e-3, 1e-3]
    recipe = replace(RECIPE, optimizer="adamw", label_smoothing=0.1, class_weights="balanced")
    train_step = TrainStep(network, data.train, recipe)
    take_steps(train_step, rates)

    optimizer = torch.optim.AdamW(reference.parameters(), weight_decay=1e-3, foreach=False)
    weight = 1 / data.train.labels.bincount()
    for indices, rate in zip(train_step.sample_batches(seed=[0]), rates, strict=True):
        inputs, labels = data.train.get_batch(indices)
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        final, hidden = reference(inputs)
        final, *hidden = (
            cross_entropy(z, labels, weight, label_smoothing=0.1) for z in (final, *hidden.values())
        )
        (final + 0.3 * sum(hidden)).backward()
        optimizer.step()
    for actual, expected in zip(network.parameters(), reference.parameters(), strict=True):
        assert (actual - expected).abs().mean() < 1e-6


def test_adamw_resumes_bit_for_bit(monkeypatch):
    options = (*PINNED, "variants=[hcl]", "optimizer=adamw", "lr=1e-3", "epochs=3")
    (uninterrupted,) = run_tiny_study(*options, "output_dir=uninterrupted")
    run_interrupted_study(monkeypatch, 1, *options)
    assert are_tensors_equal(
        load_stored_weights(*run_tiny_study(*options)),
        load_stored_weights(uninterrupted, "uninterrupted"),
    )
