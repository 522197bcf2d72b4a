import weakref
from copy import deepcopy
from pathlib import Path

import pytest
import torch
from support import are_tensors_equal, make_tiny_bert
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from hcl_bench import analyze, gdv


def make_model(width=32):
    layers = nn.Linear(4, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Linear(width, 8), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(8, 3))


def test_analyze_measures_layers_without_modifying_model():
    labels = torch.arange(300) % 3
    features, model = torch.randn(300, 4) + 6 * torch.eye(4)[labels], make_model()
    before = deepcopy(model.state_dict())
    layer_metrics = analyze(model, DataLoader(TensorDataset(features, labels), 64, shuffle=True))
    assert model.training
    assert are_tensors_equal(before, model.state_dict())
    assert layer_metrics["layer"].tolist() == ["2", "4"]
    assert layer_metrics["gdv"][0] == pytest.approx(
        gdv(model.eval()[:3](features), labels), abs=1e-6
    )
    assert layer_metrics["probe_acc"][0] > 97


def test_probe_is_scored_on_held_out_samples():
    noise = TensorDataset(torch.randn(400, 4), torch.arange(400) % 2)
    assert analyze(make_model(2000), DataLoader(noise, 64))["probe_acc"][0] < 62


def test_class_sorted_loader_is_sampled_uniformly_in_bounded_memory():
    live_batches, live_counts = weakref.WeakSet(), []

    def generate_batches():
        for step in range(300):
            live_batches.add(features := torch.randn(50, 4) + 9 * (step // 100))
            live_counts.append(len(live_batches))
            yield features, ["abc"[step // 100]] * 50

    layer_metrics = analyze(
        {"one": make_model(), "two": make_model(8)}, generate_batches(), samples=90, plot="a/b.png"
    )
    assert (set(layer_metrics["samples"]), set(layer_metrics["model"])) == ({90}, {"one", "two"})
    assert max(live_counts) <= 2
    assert layer_metrics["gdv"][0] < -0.3
    assert layer_metrics["probe_acc"][0] > 90
    assert Path("a/b.png").exists()


def test_padding_does_not_affect_backbone_without_classifier():
    def generate_batches(padding):
        for length in (4, 7):
            tokens = torch.randint(5, 10, (20, length), generator=torch.Generator().manual_seed(0))
            tokens = nn.functional.pad(tokens, (0, padding))
            yield {"input_ids": tokens, "attention_mask": tokens > 0, "labels": tokens[:, 0] % 2}

    model = make_tiny_bert().bert
    unpadded, padded = (analyze(model, generate_batches(padding)) for padding in (0, 3))
    assert "encoder.layer.2" in unpadded["layer"].tolist()
    assert unpadded["gdv"].tolist() == pytest.approx(padded["gdv"].tolist(), abs=1e-5)
