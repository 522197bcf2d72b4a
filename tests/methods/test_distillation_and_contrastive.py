"""Mutual distillation and contrastive deep supervision, checked against their equations."""

import pytest
import torch
from support import (
    PINNED,
    are_tensors_equal,
    get_run_directory,
    load_stored_weights,
    run_tiny_study,
)

from hcl_bench import attach_heads, load_run
from hcl_bench.models.lenet5 import LeNet5

LABELS = torch.tensor([0, 1, 2, 0, 1, 0])


def attach_to_lenet(method):
    images = torch.randn(12, 1, 28, 28).double()
    model = LeNet5((1, 28, 28), 4).double()
    return attach_heads(model, ["conv1", "dense"], images, method=method), images


def compute_cross_entropy(logits):
    return (logits.logsumexp(1) - logits[range(len(LABELS)), LABELS]).mean()


def assert_same_loss_and_gradients(network, *losses):
    weights = list(network.parameters())
    torch.testing.assert_close(
        *((loss, torch.autograd.grad(loss, weights, retain_graph=True)) for loss in losses)
    )


def test_mutual_distillation_matches_reference():
    network, images = attach_to_lenet("mutual_distillation")
    logits = network(images[:6])
    outputs = [logits.final, *logits.hidden.values()]
    expected = sum(map(compute_cross_entropy, outputs))
    for student in outputs:
        for teacher in (output for output in outputs if output is not student):
            target = teacher.detach().softmax(1)
            expected = expected + (target * (target / student.softmax(1)).log()).sum(1).mean()
    assert_same_loss_and_gradients(network, network.loss(logits, LABELS), expected)


def test_contrastive_matches_reference():
    network, images = attach_to_lenet("contrastive")
    logits, labels = network(images), LABELS.tolist() * 2
    expected = compute_cross_entropy(logits.final[:6])
    for projection in logits.hidden.values():
        z = projection / projection.norm(dim=1, keepdim=True)
        for anchor in range(12):
            scores = {i: (z[anchor] @ z[i] / 0.07).exp() for i in range(12) if i != anchor}
            terms = [
                -(score / sum(scores.values())).log()
                for i, score in scores.items()
                if labels[i] == labels[anchor]
            ]
            expected = expected + 0.1 * sum(terms) / len(terms) / 12
    assert_same_loss_and_gradients(network, network.loss(logits, LABELS), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "head_count"), [("mutual_distillation", 2), ("contrastive", 0)]
)
def test_study_measures_only_classifiers_and_run_loads(variant, head_count):
    (result,) = run_tiny_study(*PINNED, f"variants=[{variant}]", "augment=true", "probe_samples=0")
    epoch = result.record.history[-1]
    for metrics in (result.measured.test_acc, epoch.val_loss, epoch.train_loss):
        assert len(metrics) == 1 + head_count
    assert bool(result.measured.early_exit) == bool(head_count)
    loaded = load_run(get_run_directory(result)).network
    assert are_tensors_equal(loaded.state_dict(), load_stored_weights(result))
