"""A user's optimizer, schedule and batch transform, and mixup, EMA and gradient accumulation."""

from copy import deepcopy
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from support import are_tensors_equal, take_steps
from tiny_training import INPUTS, LABELS, make_mlp, make_network, make_splits, train_network
from torch.nn.functional import cross_entropy
from torchvision.transforms.v2 import CutMix

from hcl_bench import compare
from hcl_bench.cli.config import build_python_settings, load_settings
from hcl_bench.errors import UserError
from hcl_bench.methods.contrastive import Contrastive
from hcl_bench.methods.hcl import HCL
from hcl_bench.settings.functions import UserFunction
from hcl_bench.settings.schema import Recipe
from hcl_bench.training.batch_transforms import apply_batch_transforms, build_batch_transforms
from hcl_bench.training.predictions import predict_split
from hcl_bench.training.train_step import TrainStep
from hcl_bench.training.trainer import Trainer

CPU = torch.device("cpu")


def make_recipe(**settings):
    functions = {k: UserFunction.from_callable(v) for k, v in settings.items() if callable(v)}
    defaults = {"lr": 0.05, "epochs": 3, "batch_size": 8, "weight_decay": 0.01}
    return Recipe(**defaults | settings | functions)


def train_weights(**settings):
    return train_network(make_network(HCL()), make_recipe(**settings)).state_dict()


def add_noise(inputs, labels):
    return inputs + torch.randn_like(inputs) * np.random.rand(), labels


def create_layerwise_optimizer(groups, rate, decay):
    groups = [group for group in groups if not group["name"].startswith("backbone.0.")]
    for group in groups:
        group["lr"] *= 0.5 if group["name"].startswith("backbone.2.") else 1
    return torch.optim.AdamW(groups, rate, weight_decay=decay)


def test_user_optimizer_and_schedule_match_manual_loop():
    network = make_network(HCL())
    reference, data = deepcopy(network), make_splits()
    train_network(
        network, make_recipe(optimizer=create_layerwise_optimizer, schedule=lambda p: 1 - p)
    )

    model, step = reference.backbone, TrainStep(deepcopy(reference), data.train, make_recipe())
    rates = {model[2]: 0.025, model[4]: 0.05, reference.classifiers: 0.05}
    groups = [{"params": module.parameters(), "lr": lr} for module, lr in rates.items()]
    optimizer = torch.optim.AdamW(groups, weight_decay=0.01)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda index: 1 - (index + 0.5) / 18)
    for (indices,) in torch.cat([step.sample_batches([0, 0, epoch]) for epoch in range(3)]):
        optimizer.zero_grad()
        reference.loss(reference(INPUTS[indices]), LABELS[indices]).backward()
        optimizer.step()
        scheduler.step()
    torch.testing.assert_close(network.state_dict(), reference.state_dict())


@pytest.mark.parametrize(
    ("name", "create"),
    [("sgd", partial(torch.optim.SGD, momentum=0.9)), ("adamw", torch.optim.AdamW)],
)
def test_torch_optimizer_class_matches_builtin_with_scaled_head(name, create):
    networks = [make_network(HCL()) for _ in range(2)]
    for network, optimizer in zip(networks, (name, create), strict=True):
        network.classifiers[0].lr_scale, network.classifiers[0].scale = 0.1, 0.5
        train_network(network, make_recipe(optimizer=optimizer, decay_biases_and_norms=False))
    torch.testing.assert_close(*(network.state_dict() for network in networks))


def test_adamw_exempts_biases_from_weight_decay_by_default():
    assert load_settings().recipe.decay_biases_and_norms
    recipe, networks = load_settings("optimizer=adamw").recipe, []
    for weight_decay in (0.0, 0.5):
        networks.append(make_network(HCL()))
        data = make_splits().train
        take_steps(TrainStep(networks[-1], data, replace(recipe, weight_decay=weight_decay)), [0.1])
    for first, second in zip(*(network.parameters() for network in networks), strict=True):
        assert torch.equal(first, second) == (first.dim() == 1)


@pytest.mark.parametrize("clip_norm", [None, 0.1])
def test_accumulated_batches_match_one_larger_batch(clip_norm):
    options = {"clip_norm": clip_norm, "warm_up_steps": 2}
    torch.testing.assert_close(
        train_weights(accumulation_steps=2, **options), train_weights(batch_size=16, **options)
    )
    torch.testing.assert_close(  # an epoch has only 6 batches
        train_weights(accumulation_steps=8, **options), train_weights(batch_size=48, **options)
    )


def test_ema_is_validated_and_reported_while_training_continues_from_raw_weights():
    options = {"batch_size": 48, "epoch_tolerance": 99.0, "schedule": "constant"}
    expected = make_network(HCL()).state_dict()
    for epochs in (1, 2, 3):
        weights = train_weights(**options, epochs=epochs)
        expected = {name: 0.75 * expected[name] + 0.25 * weights[name] for name in weights}
    network, data = make_network(HCL()), make_splits()
    trainer = Trainer(network, data, make_recipe(**options, ema_decay=0.75), seed=0)
    while not trainer.is_finished:
        list(trainer.iterate_launches())
        trainer.finish_epoch()
    assert are_tensors_equal(network.state_dict(), weights)
    trainer.load_best_weights()
    torch.testing.assert_close(dict(network.state_dict()), expected)
    assert predict_split(network, data.validation, 48).loss == trainer.state.history[-1].val_loss


@pytest.mark.parametrize(
    "settings",
    [
        {"ema_decay": 0.9, "accumulation_steps": 4, "mixup_alpha": 0.4},
        {"optimizer": create_layerwise_optimizer, "batch_transform": add_noise},
        {"optimizer": torch.optim.NAdam, "schedule": lambda progress: 1 - progress},
        {"optimizer": "adamw", "decay_biases_and_norms": False},
    ],
)
def test_recipe_resumes_bit_for_bit(settings):
    recipe, checkpoint_epochs = make_recipe(**settings), (None, 1)
    expected, resumed = (train_network(make_network(HCL()), recipe, n) for n in checkpoint_epochs)
    assert are_tensors_equal(expected.state_dict(), resumed.state_dict())


def test_mixup_mixes_inputs_and_labels_equally_and_shares_first_view():
    transforms = build_batch_transforms(make_recipe(mixup_alpha=1.0), 3, CPU)
    mix = partial(apply_batch_transforms, transforms, seed=[0])
    inputs, labels = mix(torch.eye(3)[LABELS], LABELS, 1)
    assert torch.equal(inputs, labels) and labels.max() < 1
    views, view_labels = mix(torch.eye(3)[LABELS.repeat(2)], LABELS.repeat(2), 2)
    assert torch.equal(views, view_labels) and torch.equal(views[:48], inputs)
    assert not torch.equal(views[48:], inputs)
    with pytest.raises(UserError, match="mixup_alpha is 1, but must be 0 unless"):
        mix(LABELS[:, None], LABELS, 1)


def test_mixup_trains_single_logit_and_multiple_views():
    network, data = make_network(Contrastive(), make_mlp(1)), make_splits(LABELS.clamp(max=1))
    step = TrainStep(network, data.train, make_recipe(mixup_alpha=0.2))
    for _ in range(4):
        take_steps(step, [0.1] * 6)
    logits = torch.nn.functional.pad(network(INPUTS).final, (1, 0))
    assert cross_entropy(logits, data.train.labels) < 0.4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer": lambda *_: None}, "returned a NoneType, but must return a torch.optim"),
        ({"schedule": lambda progress: -1}, "returned -1 at progress="),
        ({"batch_transform": lambda x, y: x}, r"must return \(inputs, labels\)"),
        ({"batch_transform": lambda x, y: (x, x[:, :3] * 0)}, "batch_transform: labels of shape"),
    ],
)
def test_invalid_return_value_names_its_setting(settings, message):
    with pytest.raises(UserError, match=message):
        train_weights(**settings)


def test_function_is_identified_by_name_and_code():
    def parse_recipe(**settings):
        return build_python_settings(make_mlp, "data", settings).recipe

    rising, falling, repeated = (
        parse_recipe(schedule=function).schedule
        for function in (lambda p: p, lambda p: 1 - p, lambda p: p)
    )
    assert rising == repeated != falling and falling.function(0.25) == 0.75
    weak, strong = (parse_recipe(batch_transform=CutMix(alpha=alpha)) for alpha in (0.5, 1.0))
    assert weak != strong == parse_recipe(batch_transform=CutMix(alpha=1.0))
    by_path = load_settings("+grid.optimizer=[sgd,torch.optim.RMSprop]").grid["optimizer"][1]
    assert by_path == parse_recipe(optimizer=torch.optim.RMSprop).optimizer
    assert by_path.function is torch.optim.RMSprop
    with pytest.raises(UserError, match=r"schedule is math\.pi, which is not callable"):
        load_settings("schedule=math.pi")


@pytest.mark.slow
def test_lambdas_reach_worker_processes_and_numbers_are_searched():
    def run_comparison(**settings):
        return compare(
            lambda: make_mlp(),
            (INPUTS.numpy(), LABELS.numpy()),
            optimizer=lambda groups, lr, weight_decay: torch.optim.RMSprop(groups),
            schedule=lambda progress: 1 - progress,
            batch_transform=lambda inputs, labels: (inputs.flip(0), labels.flip(0)),
            grid={"ema_decay": [None, 0.5]},
            **{"budget": "smoke", "variants": ["baseline"], "seeds": [0], "lr": 0.01} | settings,
        ).runs

    in_worker = run_comparison(max_minutes=5, threads=1, output_dir="worker")
    in_process = run_comparison(threads=1)
    assert set(in_worker["status"]) == {"done"} and in_worker["run"].nunique() == 2
    assert in_worker[["run", "val_acc"]].equals(in_process[["run", "val_acc"]])
