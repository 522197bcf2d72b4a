from dataclasses import replace

import numpy as np
import pytest
import torch
from support import PINNED, get_run_directory, make_setup, run_tiny_study
from torch import nn

from hcl_bench import load_run
from hcl_bench.errors import UserError
from hcl_bench.evaluation.early_exit_forward import forward_with_early_exit
from hcl_bench.heads.head import Head
from hcl_bench.heads.network import HeadedNetwork
from hcl_bench.heads.tracing import Trace


class ResidualModel(nn.Module):
    """Its input bypasses the layers that have heads, so the batch cannot shrink."""

    def __init__(self):
        super().__init__()
        self.body, self.output = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), nn.Linear(4, 3)

    def forward(self, inputs):
        return self.output(self.body(inputs) + inputs)


def make_network(is_sequential):
    """Return a network, and the list to which its last layer appends each batch size."""
    model, batch_sizes = ResidualModel(), []
    model = nn.Sequential(model.body, model.output) if is_sequential else model
    prefix = "0" if is_sequential else "body"
    heads = [Head(f"{prefix}.{index}", kind="plain") for index in (1, 0)]
    network = HeadedNetwork(Trace(model, torch.zeros(1, 4)), heads).eval().requires_grad_(False)
    for weight in network.classifiers.parameters():
        weight.normal_()
    last_layer = model[1] if is_sequential else model.output
    last_layer.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0])))
    return network, batch_sizes


@pytest.mark.parametrize("is_sequential", [True, False])
def test_each_sample_gets_logits_of_its_first_confident_head(is_sequential):
    (network, batch_sizes), inputs = make_network(is_sequential), 2 * torch.randn(200, 4)
    final, hidden = network(inputs)
    second, first = hidden.values()
    exits_first, exits_second = (x.softmax(1).amax(1, keepdim=True) >= 0.7 for x in (first, second))
    assert exits_first.any() and (exits_second & ~exits_first).any()
    expected = first.where(exits_first, second.where(exits_second, final))

    torch.testing.assert_close(forward_with_early_exit(network, 0.7, inputs), expected)
    remaining_count = int((~exits_first & ~exits_second).sum())
    assert batch_sizes == [200, remaining_count if is_sequential else 200]


@pytest.mark.parametrize("is_sequential", [True, False])
def test_later_layers_are_skipped_once_all_samples_have_exited(is_sequential):
    network, batch_sizes = make_network(is_sequential)
    assert forward_with_early_exit(network, 0.0, torch.randn(5, 4)).shape == (5, 3)
    assert not batch_sizes


def test_last_pending_sample_stays_in_a_batch_of_two():
    (network, batch_sizes), inputs = make_network(True), torch.randn(9, 4)
    final, hidden = network(inputs)
    confidence = torch.stack(list(hidden.values())).softmax(2).amax((0, 2))
    logits = forward_with_early_exit(network, float(confidence.sort().values[:2].mean()), inputs)
    assert batch_sizes == [9, 2]
    assert logits.isclose(final).all(1).nonzero().tolist() == [[int(confidence.argmin())]]


def test_early_exit_reproduces_stored_accuracy_of_each_tolerance():
    baseline, result = run_tiny_study(*PINNED, "epochs=4")
    model, test = load_run(get_run_directory(result)), make_setup().workload.dataset.test
    names, curve = np.array(model.class_names)[test.labels], result.measured.early_exit
    assert any(point.test_acc != result.get_accuracy() for point in curve)
    for point in curve:
        predicted = model.predict(test.inputs, early_exit=point.tolerance)
        assert 100 * np.mean(names == predicted) == pytest.approx(point.test_acc)
        stored_point = model.get_exit_point(point.tolerance)
        assert stored_point.latency_ms > 0 and stored_point.backbone_latency_ms > 0
        assert replace(point, latency_ms=None, backbone_latency_ms=None) == stored_point
    with pytest.raises(UserError, match=r"early_exit is 3, .* 0, 0\.5, 1, 2, 5, 10"):
        model.predict(test.inputs, early_exit=3)
    with pytest.raises(UserError, match="early_exit=1 needs a head"):
        load_run(get_run_directory(baseline)).predict(test.inputs, early_exit=1)
