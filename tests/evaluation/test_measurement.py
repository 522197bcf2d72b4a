import pytest
import torch
from sklearn.linear_model import RidgeClassifier
from support import PINNED, build_network, get_run_directory, make_setup, run_tiny_study

from hcl_bench import gdv, load_run
from hcl_bench.evaluation import layer_analysis, probes
from hcl_bench.evaluation.early_exit import compute_early_exit_curve, simulate_early_exit
from hcl_bench.training.predictions import Predictions


@pytest.mark.parametrize("width", [5, 90])
def test_probe_matches_sklearn_ridge(width, monkeypatch):
    monkeypatch.setattr(probes, "PENALTIES", [0.1])
    features, labels = torch.randn(60, width) + 3, torch.arange(60) % 3
    penalty = 0.1 * float(features.var(dim=0, correction=0).sum())
    expected = RidgeClassifier(penalty).fit(features, labels).decision_function(features)
    weight, bias = probes.fit_ridge(features.clone(), labels, features, labels, 3)
    scores = 2 * (features @ weight + bias) - 1  # scikit-learn's targets are ±1
    assert scores.numpy() == pytest.approx(expected, abs=1e-3)


def test_probe_penalty_is_selected_on_validation_data(monkeypatch):
    monkeypatch.setattr(probes, "PENALTIES", [1e-3, 1e6])
    labels = torch.tensor([0] * 30 + [1] * 10)
    features = labels[:, None].float()

    def predict_classes(val_labels):
        weight, bias = probes.fit_ridge(features.clone(), labels, features, val_labels, 2)
        return (features @ weight + bias).argmax(dim=1)

    assert torch.equal(predict_classes(labels), labels)
    assert not predict_classes(torch.zeros_like(labels)).any()


def test_recorded_gdv_matches_layer_outputs(monkeypatch):
    monkeypatch.setattr(layer_analysis, "MAX_ACTIVATION_FLOATS", 50_000)  # forces several passes
    (record,) = run_tiny_study(*PINNED, "variants=[baseline]", "epochs=3")
    features, labels = next(make_setup().workload.get_splits().test.iterate_batches(100))
    expected = {"input": gdv(features, labels)}
    for name, layer in load_run(get_run_directory(record)).backbone.named_children():
        features = layer(features)
        expected[name] = gdv(features, labels)
    layers = record.measured.layers
    assert {entry.layer: entry.gdv for entry in layers} == pytest.approx(expected, abs=1e-5)
    assert [(entry.probe_acc or 0) > 60 for entry in layers] == [0, 1, 1, 1, 1, 0]


def make_predictions(head_correct):
    correct = torch.tensor([[True] * 4, head_correct])
    confidence = torch.tensor([[0.1] * 4, [0.99, 0.9, 0.6, 0.5]])
    return Predictions(
        ["output", "conv1"], correct.long(), torch.ones(2, 4), confidence, torch.zeros(2, 4)
    )


def test_samples_exit_at_first_confident_head():
    accuracy_and_cost = simulate_early_exit(
        make_predictions([True, False, False, False]), {"conv1": 10, "output": 30}, 0.8
    )
    assert accuracy_and_cost == (75, 20)


def test_exit_thresholds_are_selected_on_validation_data():
    network = build_network(make_setup("heads.layers=[conv1]"), "hcl")
    validation, test = make_predictions([True, True, False, False]), make_predictions([False] * 4)
    lossless = compute_early_exit_curve(network, torch.zeros(1, 1, 32, 32), validation, test)[0]
    at_head = 28 * 28 * 6 * 25 + 14 * 14 * 6 * 10
    at_output = at_head + 10 * 10 * 16 * 150 + 400 * 120 + 120 * 84 + 84 * 10
    assert 0.6 < lossless.threshold <= 0.9
    assert lossless.test_acc == 50
    assert lossless.multiply_adds == (at_head + at_output) / 2
