"""`attach_heads` with common training techniques, checked against reference gradients."""

import re
from copy import deepcopy

import pytest
import timm
import torch
from support import ROOT, make_tiny_bert
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy
from torch.utils.checkpoint import checkpoint
from torchvision.models import SwinTransformer
from transformers import TrainingArguments

from hcl_bench import attach_heads
from hcl_bench.errors import UserError
from hcl_bench.settings.registry import get_builtin_variants

X, Y = torch.linspace(-2, 2, 48).sin().view(8, 6), torch.arange(8) % 4
GROUPS = [0, 0, 1, 1]
BUILTIN_METHODS = [
    k
    for k, v in get_builtin_variants().items()
    if "coarse" not in v.get("targets", ()) and k != "equal_compute"
]


class Net(nn.Module):
    def __init__(self, run=lambda net, h: net.block(h), outputs=4):
        super().__init__()
        self.stem, self.output, self.run = nn.Linear(6, 8), nn.Linear(8, outputs), run
        self.block = nn.Sequential(nn.Linear(8, 8), nn.Tanh())

    def forward(self, x):
        return self.output(self.run(self, self.stem(x)))


def compute_expected_logits(network):
    """Return the logits of the stem head, the block head and the output."""
    net, (first, second) = network.backbone, (head.linear for head in network.classifiers)
    hidden = net.block(stem := net.stem(X))
    return first(stem), second(hidden), net.output(hidden)


def assert_same_loss_and_gradients(network, actual, expected):
    torch.testing.assert_close(actual, expected)
    weights = list(network.parameters())
    gradients = []
    for loss in (actual, expected):
        network.zero_grad()
        loss.backward()
        gradients.append([torch.zeros_like(w) if w.grad is None else w.grad for w in weights])
    torch.testing.assert_close(*gradients)


def attach_two_heads(model, **options):
    return attach_heads(model, ["stem", "block"], X, **{"lam": [0.3, 0.7]} | options)


@pytest.mark.parametrize("wrap", ["checkpoint", "compile", "ddp"])
def test_wrappers_preserve_gradients(wrap, tmp_path, request):
    checkpointed = Net(lambda net, h: checkpoint(net.block, h, use_reentrant=False))
    wrapped = network = attach_two_heads(
        checkpointed if wrap == "checkpoint" else Net(), lam=[0, 0.7]
    )
    if wrap == "compile":
        wrapped = torch.compile(network, fullgraph=True, backend="aot_eager")
    if wrap == "ddp":
        store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("GLOO_SOCKET_IFNAME", "lo")
            torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
        request.addfinalizer(torch.distributed.destroy_process_group)
        wrapped = nn.parallel.DistributedDataParallel(network)
    for _ in range(3):
        actual = network.loss(wrapped(X), Y)
        _, second, final = compute_expected_logits(network)
        assert_same_loss_and_gradients(
            network, actual, cross_entropy(final, Y) + 0.7 * cross_entropy(second, Y)
        )
    assert not any(module._forward_hooks for module in network.modules())


@pytest.mark.parametrize("options", [{}, {"alpha": 0.3}])
@pytest.mark.parametrize("arch", ["test_vit", "test_resnet", "test_convnext"])
def test_timm_checkpointing_and_compilation_preserve_gradients(arch, options):
    model, images = timm.create_model(arch, num_classes=4), torch.randn(4, 3, 160, 160)
    network = attach_heads(model, None, images, **options)
    other = deepcopy(network)
    other.backbone.set_grad_checkpointing()
    if arch == "test_vit" and options:
        other = deepcopy(network)
        other.compile(fullgraph=True, backend="eager")
    for candidate in (network, other):
        candidate.loss(candidate(images), Y[:4]).backward()
    torch.testing.assert_close(
        *([w.grad for w in candidate.parameters()] for candidate in (network, other))
    )


def test_reentrant_checkpoint_and_compiled_model_are_rejected():
    network = attach_two_heads(
        Net(
            lambda net, h: (
                checkpoint(net.block, h, use_reentrant=True) if net.training else net.block(h)
            )
        )
    )
    with pytest.raises(UserError, match="use_reentrant=False"):
        network(X)
    with pytest.raises(UserError, match="attach them first, and then compile"):
        attach_heads(torch.compile(Net(), backend="eager"), ["_orig_mod.stem"], X)


def test_skipped_layer_adds_no_loss():
    network = attach_heads(
        Net(lambda net, h: h if net.training else net.block(h)),
        ["block", "stem"],
        X,
        lam=[0.3, 0.7],
    )
    stem = network.backbone.stem(X)
    expected = cross_entropy(network.backbone.output(stem), Y)
    expected = expected + 0.7 * cross_entropy(network.classifiers[1].linear(stem), Y)
    assert_same_loss_and_gradients(network, network.loss(network(X), Y), expected)


@pytest.mark.parametrize("labels", [Y % 2, (Y % 2).float(), (Y / 3)[:, None]])
def test_single_logit_uses_binary_cross_entropy(labels):
    network = attach_two_heads(Net(outputs=1))
    losses = [
        binary_cross_entropy_with_logits(z, labels.float().view(8, 1))
        for z in compute_expected_logits(network)
    ]
    assert_same_loss_and_gradients(
        network, network.loss(network(X), labels), 0.3 * losses[0] + 0.7 * losses[1] + losses[2]
    )


def test_alpha_scales_gradient_through_recurrent_state():
    class LastState(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn, self.output = nn.LSTM(6, 8, batch_first=True), nn.Linear(8, 4)

        def forward(self, steps):
            return self.output(self.rnn(steps)[1][0][-1])

    model, steps = LastState(), torch.randn(8, 5, 6)
    full_gradient, scaled_gradient = (
        torch.autograd.grad(cross_entropy(logits, Y), model.rnn.weight_ih_l0)[0]
        for logits in (model(steps), attach_heads(model, ["rnn"], steps, alpha=0.3)(steps).final)
    )
    torch.testing.assert_close(scaled_gradient, 0.3 * full_gradient)


def test_coarse_head_supports_soft_labels_smoothing_and_class_weights():
    network, soft = attach_two_heads(Net(), coarse={"stem": GROUPS}), torch.rand(8, 4).softmax(1)
    coarse, fine, final = compute_expected_logits(network)
    expected = 0.3 * cross_entropy(coarse, soft.view(8, 2, 2).sum(2), label_smoothing=0.1)
    expected += sum(
        w * cross_entropy(z, soft, label_smoothing=0.1) for w, z in ((0.7, fine), (1, final))
    )
    assert_same_loss_and_gradients(
        network, network.loss(network(X), soft, label_smoothing=0.1), expected
    )

    weight, (coarse, fine, final) = torch.tensor([1.0, 2, 3, 4]), compute_expected_logits(network)
    expected = 0.3 * cross_entropy(coarse, Y // 2, reduction="none") @ weight[Y] / weight[Y].sum()
    expected += 0.7 * cross_entropy(fine, Y, weight) + cross_entropy(final, Y, weight)
    assert_same_loss_and_gradients(network, network.loss(network(X), Y, weight=weight), expected)


@pytest.mark.parametrize("ignored", [-100, 255])
@pytest.mark.parametrize("method", BUILTIN_METHODS)
def test_ignored_samples_do_not_affect_loss(method, ignored):
    network = attach_heads(
        Net(),
        ["stem", "block"],
        X,
        method=method,
        coarse={"stem": GROUPS} if method == "hcl" else None,
    ).eval()
    labels = torch.cat([Y[:5], torch.full((3,), ignored)])
    actual = network.loss(network(X), labels, 0.1, ignore_index=ignored)
    assert_same_loss_and_gradients(network, actual, network.loss(network(X[:5]), Y[:5], 0.1))


def test_pooled_head_accepts_channels_last_maps_at_any_resolution():
    model = SwinTransformer([4, 4], 32, [1, 1], [2, 2], [4, 4], num_classes=4).eval()
    network = attach_heads(model, ["features.1"], torch.randn(2, 3, 64, 64), kind="pooled")
    for side in (64, 40):
        images = torch.randn(2, 3, side, side)
        maps = nn.functional.adaptive_avg_pool2d(model.features[:2](images).permute(0, 3, 1, 2), 4)
        expected = network.classifiers[0].linear(maps.permute(0, 2, 3, 1).flatten(1) * 4 / 512**0.5)
        torch.testing.assert_close(network(images).hidden["features.1"], expected)


@pytest.mark.parametrize("method", ["hcl", "auxiliary", "self_distillation", "dsn"])
def test_padding_does_not_affect_heads(method):
    tokens = torch.tensor([[2, 5, 7, 3, 0, 0, 0], [2, 6, 8, 9, 9, 9, 3]])
    batch = {"input_ids": tokens, "attention_mask": (tokens > 0).long()}
    network = attach_heads(make_tiny_bert(), None, batch, method=method).eval()
    padded, unpadded = network(**batch).hidden, network(tokens[:1, :4]).hidden
    torch.testing.assert_close({name: logits[:1] for name, logits in padded.items()}, unpadded)


def test_documented_huggingface_trainer_matches_manual_step():
    page = (ROOT / "docs/own-models.md").read_text("utf-8")
    exec(re.search(r"from transformers import Trainer.*?(?=```)", page, re.S)[0], cell := {})
    tokens, labels = torch.randint(5, 10, (8, 4)), torch.arange(8) % 2
    network = attach_heads(make_tiny_bert(), None, {"input_ids": tokens})
    plain = deepcopy(network)
    plain.loss(plain(tokens), labels).backward()
    torch.optim.SGD(plain.parameters(), 0.1).step()

    step = {"max_steps": 1, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    step |= {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "use_cpu": True}
    options = TrainingArguments(
        "out", **step, remove_unused_columns=False, label_names=["labels"], report_to=[]
    )
    data = [{"input_ids": x, "labels": y} for x, y in zip(tokens, labels, strict=True)]
    trainer = cell["HeadsTrainer"](network, options, train_dataset=data)
    trainer.train()
    torch.testing.assert_close(network.state_dict(), plain.state_dict())
    assert trainer.predict(data).predictions.shape == (8, 2)
