"""The time of whole studies, against an optimized PyTorch script that trains the same runs."""

from contextlib import redirect_stdout
from io import StringIO
from statistics import fmean
from typing import NamedTuple

import numpy as np
import optimized_pytorch
import torch
from measurement import time_call, time_python
from sklearn.datasets import make_classification
from stock_pytorch import MLP_WIDTHS, build_mlp_layers
from torch import nn
from workloads import TRAIN

from hcl_bench import compare
from hcl_bench.cli.config import load_settings
from hcl_bench.training.hardware import choose_hardware


class StudySize(NamedTuple):
    train_size: int
    epoch_count: int
    seed_count: int

    @property
    def split_sizes(self):
        """The sizes of the training, validation and test splits, in the ratio of CIFAR-10's."""
        return self.train_size, self.train_size // 9, 2 * self.train_size // 9


# By model and device type.
FIXED_STUDY_SIZES = {
    "hinton": {"cpu": StudySize(4096, 4, 2), "cuda": StudySize(45_000, 6, 2)},
    "resnet18": {"cpu": StudySize(4096, 2, 1), "cuda": StudySize(45_000, 3, 2)},
}
TUNED_STUDY_SIZES = {
    "lenet5": {"cpu": StudySize(8192, 3, 2), "cuda": StudySize(45_000, 2, 1)},
    "mlp": {"cpu": StudySize(9216, 20, 3)},
}


def benchmark_studies(options, directory):
    """Time studies with given settings, against an optimized script that trains the same runs."""
    return _benchmark_models(FIXED_STUDY_SIZES, options, directory, "lr=0.01", "lam=0.1")


def benchmark_tuned_studies(options, directory):
    """Time tuned studies, against an optimized script that trains the same runs."""
    return _benchmark_models(TUNED_STUDY_SIZES, options, directory)


def _benchmark_models(sizes, options, directory, *overrides):
    table = []
    for model in options.models:
        hardware = choose_hardware(load_settings(f"model={model}", f"device={options.device}"))
        if not (size := sizes.get(model, {}).get(hardware.device.type)):
            continue
        size, output_directory = StudySize(*options.size or size), directory / model
        if model == "mlp":
            seconds, script_seconds = _time_compare(size, output_directory)
        else:
            seconds, script_seconds = _time_command_line(
                model, size, hardware, options, output_directory, overrides
            )
        runs = optimized_pytorch.read_runs(_find_runs_file(output_directory))
        run_count = len({run["run"] for run in runs})
        accuracy = fmean(float(run["test_acc"]) for run in runs if run["test_acc"])
        study = f"{run_count} runs of {size.epoch_count} epochs on {size.train_size:,} samples"
        table.append(
            {
                "Model": model,
                "Precision": hardware.precision,
                "Study": study,
                "Test accuracy": f"{accuracy:.0f}%",
                "Script": f"{script_seconds:.0f} s",
                "Ours": f"{seconds:.0f} s",
                "Ratio": f"{script_seconds / seconds:.2f}×",
            }
        )
    return table


def _time_command_line(model, size, hardware, options, output_directory, overrides):
    """Return the seconds of the study and of the script, each in a new interpreter."""
    data_path = output_directory.with_suffix(".npz")
    _write_images(data_path, size)
    seconds, _ = time_python(
        *TRAIN,
        *(f"model={model}", f"device={options.device}", f"compile={options.compile}"),
        *(f"epochs={size.epoch_count}", f"seeds={list(range(size.seed_count))}"),
        # The script analyzes no layers, so hcl_bench analyzes them on few samples.
        *("gdv_samples=100", "probe_samples=0"),
        *("dataset=custom", f"dataset.path='{data_path}'", f"output_dir='{output_directory}'"),
        *overrides,
        *options.overrides,
    )
    script_seconds, _ = time_python(
        optimized_pytorch.__file__,
        *(_find_runs_file(output_directory), data_path, model, hardware.device, hardware.precision),
        *["--compile"] * options.compile,
    )
    return seconds, script_seconds


def _time_compare(size, output_directory):
    """Return the seconds of an MLP's study through `compare` and of the script, in this process."""
    x, y = (torch.tensor(array).split(size.split_sizes) for array in _make_vectors(size))
    train, validation, test = splits = list(zip(x, y, strict=True))

    def run_study():
        with redirect_stdout(StringIO()):
            compare(
                lambda: nn.Sequential(*build_mlp_layers()),
                train,
                test,
                validation=validation,
                epochs=size.epoch_count,
                seeds=list(range(size.seed_count)),
                device="cpu",
                output_dir=output_directory,
            )

    seconds = time_call(run_study)
    runs = optimized_pytorch.read_runs(_find_runs_file(output_directory))
    return seconds, time_call(lambda: optimized_pytorch.train_runs(runs, splits, "mlp"))


def _make_vectors(size):
    """Return standardized vectors and their labels, of ten classes that can be learned."""
    x, y = make_classification(
        sum(size.split_sizes), MLP_WIDTHS[0], n_informative=24, n_classes=10, random_state=0
    )
    return (x / x.std(axis=0)).astype(np.float32), y


def _write_images(path, size):
    """Write images of CIFAR-10's shape: each vector as an 8 × 8 mosaic, plus pixel noise."""
    vectors, labels = _make_vectors(size)
    mosaics = (96 + 32 * vectors).clip(0, 191).astype(np.uint8).reshape(-1, 8, 8, 1)
    noise = np.random.default_rng(0).integers(64, size=(len(labels), 32, 32, 3), dtype=np.uint8)
    images, offsets = mosaics.repeat(4, 1).repeat(4, 2) + noise, np.cumsum(size.split_sizes[:-1])
    arrays = {
        f"{key}_{name}": part
        for key, array in (("x", images), ("y", labels))
        for name, part in zip(optimized_pytorch.SPLIT_NAMES, np.split(array, offsets), strict=True)
    }
    np.savez(path, **arrays)


def _find_runs_file(output_directory):
    return max(output_directory.glob("reports/*/runs.csv"))
