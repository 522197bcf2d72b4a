"""Alternative methods and controls, checked against their equations."""

import pytest
import torch
from support import (
    PINNED,
    are_tensors_equal,
    build_network,
    get_run_directory,
    load_stored_weights,
    make_setup,
    run_interrupted_study,
    run_tiny_study,
    take_steps,
)
from torch import nn

from hcl_bench import attach_heads, load_run
from hcl_bench.errors import UserError
from hcl_bench.methods.auxiliary import Auxiliary
from hcl_bench.methods.baseline import Baseline
from hcl_bench.methods.dsn import DeeplySupervised
from hcl_bench.methods.hcl import HCL
from hcl_bench.methods.hcl_decay import DecayingHCL
from hcl_bench.methods.label_smoothing import LabelSmoothing
from hcl_bench.methods.self_distillation import SelfDistillation
from hcl_bench.models.lenet5 import LeNet5
from hcl_bench.settings.schema import Recipe
from hcl_bench.training.train_step import TrainStep

METHODS = {
    "baseline": Baseline,
    "hcl": HCL,
    "hcl_decay": DecayingHCL,
    "dsn": DeeplySupervised,
    "auxiliary": Auxiliary,
    "self_distillation": SelfDistillation,
    "label_smoothing": LabelSmoothing,
    "placebo": HCL,
}
VARIANTS = [name for name in METHODS if name not in ("baseline", "hcl")]
LAM = 0.6


def compute_cross_entropy(logits, target):
    return -(target * (logits - logits.logsumexp(1, keepdim=True))).sum(1).mean()


def compute_hinge_loss(logits, target):
    return ((1 - (2 * target - 1) * logits).clamp(min=0) ** 2).sum(1).mean()


def compute_expected_loss(name, final, heads, target, progress):
    plain, hidden = (
        compute_cross_entropy(final, target),
        sum(compute_cross_entropy(head, target) for head in heads),
    )
    if name == "dsn":
        loss = compute_hinge_loss if target.shape[1] <= 10 else compute_cross_entropy
        early = sum(loss(head, target) for head in heads) if progress < 0.25 else 0
        return loss(final, target) + LAM * early
    if name == "self_distillation":
        teacher = torch.tensor((final / 3).softmax(1).tolist(), dtype=final.dtype)
        return plain + LAM * (
            0.7 * hidden + 0.3 * sum(compute_cross_entropy(h / 3, teacher) for h in heads)
        )
    if name == "label_smoothing":
        return compute_cross_entropy(final, 0.9 * target + 0.1 / target.shape[1])
    return plain + LAM * hidden * (1 - progress if name == "hcl_decay" else 1)


def run_lenet_with_heads(method, classes=10, **options):
    images, labels = torch.randn(6, 1, 28, 28).double(), torch.arange(6)
    model = LeNet5((1, 28, 28), classes).double()
    network = attach_heads(model, ["conv1", "conv2", "dense"], images, method=method, **options)
    return network, network(images), labels


def compute_gradients(loss, module):
    weights = list(module.parameters())
    return torch.autograd.grad(loss, weights, retain_graph=True, materialize_grads=True)


@pytest.mark.parametrize("classes", [10, 11])
@pytest.mark.parametrize("progress", [0, 0.125, 0.5, 1])
@pytest.mark.parametrize("name", VARIANTS)
def test_loss_and_gradients_match_reference(name, progress, classes):
    network, logits, labels = run_lenet_with_heads(name, classes, lam=LAM)
    assert len(logits.hidden) == {"placebo": 1, "label_smoothing": 0}.get(name, 3)
    target = torch.eye(classes).double()[labels]
    expected = compute_expected_loss(name, logits.final, logits.hidden.values(), target, progress)
    actual = network.loss(logits, labels, progress)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        compute_gradients(actual, network), compute_gradients(expected, network)
    )


def test_teacher_receives_no_gradient():
    network, logits, labels = run_lenet_with_heads(SelfDistillation(teacher_share=1.0))
    final_loss = nn.functional.cross_entropy(logits.final, labels)
    output_layer = network.backbone.output
    torch.testing.assert_close(
        compute_gradients(network.loss(logits, labels), output_layer),
        compute_gradients(final_loss, output_layer),
    )


@pytest.mark.parametrize("name", ["hcl_decay", "dsn"])
def test_scheduled_method_requires_progress(name):
    network, logits, labels = run_lenet_with_heads(name)
    with pytest.raises(UserError, match="pass progress="):
        network.loss(logits, labels)


def test_variant_name_selects_same_method_in_study_and_attach_heads():
    variants = make_setup(f"variants=[{','.join(METHODS)}]", "model=resnet18").variants
    assert {name: variant.method for name, variant in variants.items()} == METHODS
    assert {name: type(run_lenet_with_heads(name)[0].method) for name in METHODS} == METHODS
    layers = [
        [head.layer for head in variants[name].offered_heads] for name in ("auxiliary", "placebo")
    ]
    assert layers == [["block2", "block5"], ["block8"]]


@pytest.mark.parametrize(("variant", "lr_scale"), [("dsn", 0.001), ("hcl", 64 / (6 * 14 * 14))])
def test_slow_heads_use_scaled_lr(variant, lr_scale):
    setup = make_setup(f"variants=[{variant}]")
    network = build_network(setup, variant)
    train_step = TrainStep(network.train(), setup.workload.get_splits().train, Recipe())
    weights = [network.backbone.conv1[0].weight, network.classifiers[0].linear.weight]
    before = [weight.clone() for weight in weights]
    take_steps(train_step, [10.0])
    momenta = dict(zip(network.parameters(), train_step.get_optimizer_state(), strict=True))
    for weight, old, scale in zip(weights, before, (1, lr_scale), strict=True):
        torch.testing.assert_close(weight, old - 10 * scale * momenta[weight]["momentum_buffer"])


@pytest.mark.parametrize(
    "model",
    ["hinton", "resnet18 model.width=8", "mlp", "torchvision model.arch=mobilenet_v3_small"],
)
def test_method_takes_a_step_on_each_model(model):
    setup = make_setup(f"variants=[{','.join(VARIANTS)}]", *f"model={model}".split())
    for name in VARIANTS:
        network = build_network(setup, name).train()
        weights_to_check = [
            next(part.parameters()) for part in (network.backbone, *network.classifiers)
        ]
        before = [weight.clone() for weight in weights_to_check]
        losses = take_steps(
            TrainStep(network, setup.workload.get_splits().train, Recipe(batch_size=8)), [0.1]
        )
        assert max(losses.values()) < 7
        assert not any(map(torch.equal, weights_to_check, before))


@pytest.mark.parametrize("name", VARIANTS)
def test_method_learns_resumes_bit_for_bit_and_loads(name, monkeypatch):
    options = (*PINNED, f"variants=[{name}]", "lr=0.05", "epochs=8", "batch_size=16")
    options += ("+grid.label_smoothing=[0.1]",) * (name == "label_smoothing")
    (uninterrupted,) = run_tiny_study(*options, "output_dir=uninterrupted")
    run_interrupted_study(monkeypatch, 1, *options)
    (resumed,) = run_tiny_study(*options)
    assert uninterrupted.get_accuracy() > 50
    assert resumed.record.history == uninterrupted.record.history
    assert are_tensors_equal(
        load_run(get_run_directory(resumed)).network.state_dict(),
        load_stored_weights(uninterrupted, "uninterrupted"),
    )
