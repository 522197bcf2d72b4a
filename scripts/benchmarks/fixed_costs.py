"""The time and memory that a study needs besides training, and the command line's startup time."""

from functools import partial
from statistics import median

import torch
from measurement import format_time_and_memory, measure_resident_gb, time_python, to_table
from workloads import TRAIN, create_noise_setup, run_noise_study


def benchmark_scaling(options, directory):
    """Time whole LeNet-5 runs of one epoch, including setup and evaluation."""
    overrides = f"variants=[hcl] epochs=1 device={options.device} gdv_samples=200 probe_samples=200"

    def run_study(sample_count, seed):
        run_noise_study(directory, sample_count, *overrides.split(), f"seeds=[{seed}]")

    measurements = {}
    run_study(500, seed=0)  # triggers the lazy imports
    for sample_count in (10_000, 100_000):
        create_noise_setup(directory, sample_count)  # writes the data set before the timer starts
        measurements[f"{sample_count:,} samples"] = format_time_and_memory(
            partial(run_study, sample_count, seed=0), torch.device("cpu")
        )
    for seed in range(1, 51):
        run_study(500, seed)
        if seed in (5, 25, 50):
            measurements[f"resident after {seed} runs"] = f"{measure_resident_gb():.3f} GB"
    return to_table(measurements)


def benchmark_startup(options, directory):
    """Time commands that train nothing."""

    def format_median_time(*arguments, exit_code=0):
        timings = [time_python(*TRAIN, *arguments, exit_code=exit_code)[0] for _ in range(4)]
        return f"{median(timings[1:]):.2f} s"

    return to_table(
        {
            "--help": format_median_time("--help"),
            "+lrr=1": format_median_time("+lrr=1", exit_code=2),
            "a repeated command with nothing to train": format_median_time(
                "budget=smoke", f"output_dir='{directory}'"
            ),
        }
    )
