import pytest
import torch
from torch.nn.functional import cross_entropy

from hcl_bench import attach_heads
from hcl_bench.heads.placement import assign_targets
from hcl_bench.methods.hierarchical import Hierarchical
from hcl_bench.models.mlp import MLP

ALPHA, L2 = 0.3, 0.01
LABELS = torch.arange(8) % 4
HALVES, THIRDS = torch.tensor([0, 0, 1, 1]), torch.tensor([0, 1, 2, 2])


def compute_gradient(loss, module):
    parts = torch.autograd.grad(loss, list(module.parameters()), retain_graph=True)
    return torch.cat([part.flatten() for part in parts])


def make_branched_mlp(coarse):
    model, inputs = MLP((5,), 4, [9, 8, 7]), torch.randn(8, 5)
    options = {"coarse": coarse, "alpha": ALPHA, "l2": L2, "kind": "plain"}
    network = attach_heads(model, list(coarse), inputs, **options)
    losses, features = [], inputs
    for (layer, parents), head in zip(coarse.items(), network.classifiers, strict=True):
        module = model.get_submodule(layer)
        features = module(features)
        penalty = L2 * module[0].weight.square().sum()
        losses.append(cross_entropy(head.linear(features), parents[LABELS]) + penalty)
    final = cross_entropy(model(inputs), LABELS)
    return model, network, network.loss(network(inputs), LABELS), final, losses


def test_gradients_follow_the_alpha_rule():
    model, network, loss, final, (hidden,) = make_branched_mlp({"dense1": HALVES})
    shared = ALPHA * compute_gradient(final, model.dense1) + (1 - ALPHA) * compute_gradient(
        hidden, model.dense1
    )
    torch.testing.assert_close(compute_gradient(loss, model.dense1), shared)
    for upper in (model.dense2, model.dense3, model.output):
        torch.testing.assert_close(compute_gradient(loss, upper), compute_gradient(final, upper))
    branch = network.classifiers
    torch.testing.assert_close(compute_gradient(loss, branch), compute_gradient(hidden, branch))


def test_alpha_rule_applies_at_each_branch():
    model, _, loss, final, (lower, upper) = make_branched_mlp({"dense1": HALVES, "dense2": THIRDS})
    above = ALPHA * final + (1 - ALPHA) * upper
    torch.testing.assert_close(
        compute_gradient(loss, model.dense2), compute_gradient(above, model.dense2)
    )
    below = ALPHA * above + (1 - ALPHA) * lower
    torch.testing.assert_close(
        compute_gradient(loss, model.dense1), compute_gradient(below, model.dense1)
    )


def test_layers_and_targets_are_paired_in_order():
    coarse, middle, fine = ("a", (0, 1)), ("b", (0, 1)), ("fine", None)
    assert [h.name for h in assign_targets(["x", "y", "z"], [coarse, fine], "plain")] == [
        "x:a",
        "y:a",
        "z",
    ]
    on_one_layer = Hierarchical(alpha=ALPHA).heads(assign_targets(["x"], [coarse, middle], "plain"))
    assert [head.name for head in on_one_layer] == ["x:a", "x:b"]
    assert [head.own_gradient_scale for head in on_one_layer] == pytest.approx([0.35, 0.35])
