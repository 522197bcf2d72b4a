"""The reference scripts do the same work as hcl_bench, and the measurements detect a leak."""

import platform
import subprocess
import sys
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
from support import ROOT, build_network

BENCHMARK_DIRECTORY = ROOT / "scripts/benchmarks"


@pytest.fixture(autouse=True)
def add_benchmarks_to_path(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARK_DIRECTORY)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)  # the stock script sets it


def copy_weights(source, target, map_shapes):
    """Copy weights from hcl_bench, which flattens maps as (H, W, C), to the (C, H, W) order."""
    for source_weight, target_weight in zip(source.parameters(), target.parameters(), strict=True):
        if source_weight.dim() == 2 and (shape := map_shapes.get(source_weight.shape[1])):
            channels, height, width = shape
            source_weight = source_weight.view(-1, height, width, channels).permute(0, 3, 1, 2)
        target_weight.detach().copy_(source_weight.reshape(target_weight.shape))


@pytest.mark.parametrize("model", ["lenet5", "hinton", "resnet18"])
def test_stock_network_has_the_same_loss(model, tmp_path):
    setup = import_module("workloads").create_noise_setup(
        tmp_path, 100, f"model={model}", "device=cpu"
    )
    network = build_network(setup, "hcl").train()
    stock = import_module("stock_pytorch").StockTrainer(setup, batch_size=4).network
    images, labels = 3 * torch.randn(4, 3, 32, 32), torch.arange(4)

    features, maps = images, {}
    for layer in network.backbone:
        if (features := layer(features)).dim() == 4:
            maps[features[0].numel()] = features.shape[1:]
    copy_weights(network.backbone, stock.layers, maps)
    copy_weights(network.classifiers, stock.heads, maps)
    torch.testing.assert_close(stock(images, labels), network.loss(network(images), labels))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--compile", "needs a GPU"),
        ("--models vgg", "invalid choice"),
        ("gvd", "unknown benchmarks"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, cause, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["run_benchmarks.py", "--device", "cpu", *arguments.split()])
    with pytest.raises(SystemExit):
        import_module("run_benchmarks").main()
    assert cause in capsys.readouterr().err


LEAK_AFTER_A_LARGE_RUN = """
import torch
from measurement import measure_resident_gb
from hcl_bench.training.hardware import keep_freed_memory

keep_freed_memory()
torch.ones(50_000_000)
before = measure_resident_gb()
leak = torch.ones(10_000_000)
print(measure_resident_gb() - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="malloc_trim needs glibc")
def test_resident_size_detects_a_leak_into_previously_freed_memory():
    command = [sys.executable, "-c", LEAK_AFTER_A_LARGE_RUN]
    growth = float(subprocess.check_output(command, cwd=BENCHMARK_DIRECTORY))
    assert growth == pytest.approx(0.04, abs=0.01)


def make_study_options(model, size, *overrides):
    return SimpleNamespace(
        models=[model], device="cpu", compile=False, size=size, overrides=overrides
    )


@pytest.mark.slow
def test_study_benchmark_trains_the_same_runs_as_the_script(tmp_path):
    options = make_study_options("lenet5", (200, 1, 1), "max_trials=2")
    (row,) = import_module("study_speed").benchmark_tuned_studies(options, tmp_path)
    assert row["Study"] == "4 runs of 1 epochs on 200 samples"
    assert len(list(tmp_path.glob("lenet5/runs/*/record.json"))) == 4


def test_script_trains_each_run_once_and_tests_the_final_ones():
    script = import_module("optimized_pytorch")
    trial = {"lr": 0.1, "lam": 0.3, "seed": 0, "epochs": 1, "variant": "hcl", "stage": "search"}
    runs = [trial | {"run": "a"}, trial | {"run": "b"}, trial | {"run": "b", "stage": "final"}]
    splits = [(torch.randn(8, 64), torch.arange(8))] * 3
    accuracies = script.train_runs(runs, splits, "mlp")
    assert {run: value is not None for run, value in accuracies.items()} == {"a": False, "b": True}


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="malloc_trim needs glibc")
def test_training_benchmark_times_the_stock_script_and_the_default_path(tmp_path, monkeypatch):
    training_speed = import_module("training_speed")
    monkeypatch.setattr(training_speed, "SAMPLE_COUNT", 300)
    monkeypatch.setitem(training_speed.CPU_STEP_COUNTS, "lenet5", 1)
    monkeypatch.setattr(training_speed, "measure_convolution_flop_rate", lambda *_: 1e12)
    # No DataLoader workers: each would be a new interpreter.
    monkeypatch.setattr(
        training_speed.StockTrainer, "select_worker_count", lambda self, _: self._create_loader(0)
    )
    options = SimpleNamespace(models=["lenet5"], device="cpu", compile=False, rounds=1)
    stock_row, default_row, *_ = training_speed.benchmark_training(options, tmp_path)
    assert (stock_row["Path"], stock_row["Against stock"]) == ("stock, 0 workers", "1.00×")
    assert default_row["Path"] == "default"
