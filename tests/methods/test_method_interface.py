"""Features, sample indices, views, state and projection heads of a `Method`."""

from copy import deepcopy

import pytest
import torch
from pydantic import PrivateAttr
from support import are_tensors_equal
from tiny_training import INPUTS, LABELS, SAMPLE_COUNT, make_mlp, make_network, train_network
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset, default_collate

from hcl_bench import Method, attach_heads, compare
from hcl_bench.errors import UserError
from hcl_bench.heads.network import HeadedNetwork
from hcl_bench.heads.tracing import Trace
from hcl_bench.methods.hcl import HCL
from hcl_bench.settings.schema import Recipe
from hcl_bench.training.splits import sample_epoch_batches

X, Y = torch.linspace(-2, 2, 40).sin().view(8, 5), torch.arange(8) % 3
RECIPE = Recipe(lr=0.1, epochs=3, batch_size=8)


class Centers(Method):
    """Has trained parameters, a buffer for each sample, and a private step counter."""

    _step_count: int = PrivateAttr(0)

    def build_state(self, shapes, num_classes, sample_count):
        state = nn.Embedding(num_classes, shapes[0][0])
        state.register_buffer("visits", torch.zeros(sample_count))
        return state

    def loss(self, final, hidden, progress):
        self._step_count += 1
        self.state.visits[final.sample_indices] += 1
        distance = (hidden[0].features - self.state(final.labels)).square().mean()
        weight = self.state.visits[final.sample_indices].mean() / self._step_count
        return final.cross_entropy + weight * distance


class Projection(Method):
    def classifier(self, shape, num_classes, kind):
        return nn.Linear(shape[0], 8)

    def loss(self, final, hidden, progress):
        return final.cross_entropy + hidden[0].logits.square().mean()


def test_features_carry_gradient_to_backbone_and_state():
    model = make_mlp()
    network = attach_heads(model, ["1"], X, method=Centers(), sample_count=20)
    actual = network.loss(network(X), Y, sample_indices=torch.arange(8) + 12)
    centers = network.method_state.weight
    expected = cross_entropy(model(X), Y) + (model[:2](X) - centers[Y]).square().mean()
    weights = [*model.parameters(), centers]
    torch.testing.assert_close(*((x, torch.autograd.grad(x, weights)) for x in (actual, expected)))
    assert network.method_state.visits.tolist() == [0] * 12 + [1] * 8
    assert network.parameter_groups(0.1)[-1]["params"] == [centers]
    duplicate = deepcopy(network)
    assert duplicate.method.state is duplicate.method_state is not network.method_state


def test_state_for_each_sample_requires_sample_count():
    with pytest.raises(UserError, match=r"sample_count is None, but Centers\.build_state needs"):
        attach_heads(make_mlp(), ["1"], X, method=Centers())


def test_state_is_trained_and_does_not_leak_between_runs():
    method = Centers()
    networks = [make_network(method) for _ in range(3)]
    networks[0].check_loss()
    for network, lr in zip(networks, (0.1, 0.1, 1e-30), strict=True):
        train_network(network, Recipe(lr=lr, epochs=3, batch_size=8))
        assert network.method._step_count == 3 * SAMPLE_COUNT // 8
        assert network.method_state.visits.tolist() == [3] * SAMPLE_COUNT
    assert method._step_count == 0
    assert are_tensors_equal(networks[0].state_dict(), networks[1].state_dict())
    assert not torch.equal(networks[0].method_state.weight, networks[2].method_state.weight)


def test_stateful_method_resumes_bit_for_bit_and_loads_without_state():
    expected, resumed = (
        train_network(make_network(Centers()), RECIPE, resume_after=epoch) for epoch in (None, 1)
    )
    assert are_tensors_equal(expected.state_dict(), resumed.state_dict())
    for_inference = HeadedNetwork(Trace(make_mlp(), X), resumed.heads)
    for_inference.load_state_dict(resumed.state_dict())
    assert torch.equal(for_inference(X).final, resumed(X).final)


def test_compute_loss_before_training_leaves_no_state():
    network = make_network(Centers())
    loss, _ = network.compute_loss(network(X), Y, torch.tensor(0.5))
    assert loss.isfinite() and network.method_state is None


def test_views_repeat_samples_whose_indices_match_their_labels():
    outputs = []

    class TwoViews(Method):
        view_count = 2

        def loss(self, final, hidden, progress):
            outputs.append(final)
            return final.cross_entropy

    train_network(make_network(TwoViews()), Recipe(batch_size=8))
    assert len(outputs) == SAMPLE_COUNT // 8
    for final in outputs:
        first, second = final.views
        assert torch.equal(final.labels, LABELS[final.sample_indices])
        assert torch.equal(first.sample_indices, second.sample_indices)
        assert second.cross_entropy == cross_entropy(final.logits[8:], final.labels[8:])


@pytest.mark.slow
def test_collate_fn_that_sorts_reorders_sample_indices_and_excludes_views():
    rows = {}  # sample index -> the feature rows that it came with

    class Recorder(Method):
        def loss(self, final, hidden, progress):
            if len(final.labels) == 8:  # a training batch
                for index, row in zip(final.sample_indices, hidden[0].features, strict=True):
                    rows.setdefault(int(index), set()).add(tuple(row.tolist()))
            return final.cross_entropy

    def run_comparison(variant):
        compare(
            lambda: nn.Sequential(nn.Identity(), *make_mlp()),
            TensorDataset(INPUTS, LABELS),
            collate_fn=lambda batch: default_collate(sorted(batch, key=lambda item: item[0][0])),
            variants=[variant],
            heads={"layers": ["0"]},
            **{"budget": "smoke", "seeds": [0], "lr": 0.1, "epochs": 3, "batch_size": 8},
            workers=1,
        )

    run_comparison(Recorder)
    assert {len(values) for values in rows.values()} == {1}
    with pytest.raises(UserError, match="view_count=2, so collate_fn must keep the order"):
        run_comparison("contrastive")


def test_first_view_has_baseline_augmentation_and_second_view_differs():
    first, second = sample_epoch_batches(32, 8, True, [0], view_count=2).chunk(2, dim=2)
    assert torch.equal(first, sample_epoch_batches(32, 8, True, [0]))
    assert torch.equal(first[:, 0], second[:, 0]) and not torch.equal(first, second)


def test_loss_may_differentiate_logits_with_respect_to_parameters():
    class GradientPenalty(Method):
        def loss(self, final, hidden, progress):
            inputs = [hidden[0].features, hidden[0].layer.weight]
            gradients = torch.autograd.grad(hidden[0].cross_entropy, inputs, create_graph=True)
            return final.cross_entropy + sum(gradient.square().sum() for gradient in gradients)

    network = attach_heads(make_mlp(), ["0"], X, method=GradientPenalty())
    network.loss(network(X), Y).backward()
    assert network.classifiers[0].linear.weight.grad.any()


def test_projection_head_trains_and_has_no_metrics():
    network = make_network(Projection())
    before = network.classifiers[0].weight.clone()
    train_network(network, RECIPE)
    assert network.output_names == ["output"]
    assert network.forward_to("1", X).shape == (8, 8)
    assert not torch.equal(network.classifiers[0].weight, before)


class UntrainedParameter(Method):
    _scale: nn.Parameter = PrivateAttr(default_factory=lambda: nn.Parameter(torch.ones(3)))

    def loss(self, final, hidden, progress):
        return cross_entropy(final.logits * self._scale, final.labels)


class ProjectionAsClassifier(Projection):
    def loss(self, final, hidden, progress):
        return final.cross_entropy + hidden[0].cross_entropy


class WrongInputWidth(Projection):
    def classifier(self, shape, num_classes, kind):
        return nn.Linear(1, num_classes)


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (UntrainedParameter, r"shape \(3,\) that no optimizer updates: return it from build_state"),
        (ProjectionAsClassifier, r"head 1 returns shape \(8,\) for 3 classes, so it is not a"),
        (WrongInputWidth, r"the head on 1 fails on features of shape \(6,\)"),
    ],
)
def test_faulty_method_is_rejected_before_training(method, message):
    with pytest.raises(UserError, match=message):
        attach_heads(make_mlp(), ["1"], X, method=method())


@pytest.mark.parametrize(
    ("width", "labels", "message"),
    [
        (3, torch.ones(8, 3), r"shape \(8, 3\) have row sums from 3 to 3"),
        (3, torch.ones(8, 3).long(), r"shape \(8, 3\) and dtype torch.int64"),
        (3, X[:, 0], r"shape \(8,\) and dtype torch.float32"),
        (3, Y[:5], r"shape \(5,\)"),
        (3, Y + 1, "from 1 to 3, but must be classes from 0 to 2"),
        (3, Y - 1, "from -1 to 1, but must be classes from 0 to 2"),
        (1, torch.tensor([13.2, -4] * 4), "from -4 to 13.2, but must be probabilities from 0 to 1"),
        (1, Y, "from 0 to 2, but must be classes from 0 to 1"),
    ],
)
def test_loss_rejects_labels_that_are_not_classes(width, labels, message):
    network = attach_heads(make_mlp(width), ["1"], X)
    with pytest.raises(UserError, match=message):
        network.loss(network(X), labels)


def test_submodule_in_eval_mode_keeps_its_statistics():
    def train_batch_norms(set_modes):
        model = nn.Sequential(nn.BatchNorm1d(5), nn.BatchNorm1d(5), *make_mlp())
        set_modes(model)
        train_network(make_network(HCL(), model), RECIPE)
        return [bool(norm.num_batches_tracked) for norm in model[:2]]

    def load_pretrained_submodule(model):
        model[0].eval().save_pretrained = None

    assert train_batch_norms(lambda model: model[0].eval()) == [False, True]
    assert train_batch_norms(lambda model: model.eval()) == [True, True]
    assert train_batch_norms(load_pretrained_submodule) == [True, True]
