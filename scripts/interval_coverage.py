"""Measure the coverage of the 95% interval, by replaying whole studies on stored scores.

    python scripts/interval_coverage.py CACHE_DIRECTORY [--studies 5000]

The first call trains a small MLP at every grid point of every replicate of two tasks, and stores
the scores in CACHE_DIRECTORY. Delete that directory after a change to the training code.
"""

import argparse
import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parent / "benchmarks"))

from score_table import load_replicate
from study_replay import replay_studies
from tuning_procedures import PROCEDURES

from hcl_bench.cli.config import load_settings
from hcl_bench.report.formats import as_markdown
from hcl_bench.search.space import Space
from hcl_bench.study.setup import Setup
from hcl_bench.training.hardware import choose_hardware, keep_freed_memory

TASKS = {
    "Fashion-MNIST": "dataset=fmnist train_size=1400",
    "MNIST": "dataset=mnist train_size=6250 dataset.val_fraction=0.8",
}
OVERRIDES = (
    "model=mlp model.widths=[16,16] dataset.image_size=7 epochs=10 batch_size=64 "
    "train_size_includes_validation=true device=cpu"
)
# Consecutive values of the default log-scale axes of model=mlp.
BASELINE_AXES = {
    "lr": (0.0125, 0.025, 0.05, 0.1, 0.2, 0.4, 0.8),
    "weight_decay": (0.000125, 0.00025, 0.0005, 0.001, 0.002, 0.004, 0.008, 0.016, 0.032, 0.064),
}
HCL_AXES = BASELINE_AXES | {"lam": (0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0)}
POINTS = Space(BASELINE_AXES).grid + Space(HCL_AXES).grid
SPLIT_COUNT = 30
FIXED_SPLIT_COUNT = 4  # splits that have several seeds, as a shared search requires
FIXED_SPLIT_SEED_COUNT = 8


def load_table(setup, directory):
    """Return the replicates of each validation split. No two replicates have the same seed."""
    table = []
    for split_index in range(SPLIT_COUNT):
        seed_count = FIXED_SPLIT_SEED_COUNT if split_index < FIXED_SPLIT_COUNT else 1
        seeds = range(split_index, seed_count * SPLIT_COUNT, SPLIT_COUNT)
        table.append([load_replicate(setup, POINTS, split_index, s, directory) for s in seeds])
    return table


def format_summary(summary):
    return {
        "coverage": f"{summary.coverage:.1%}",
        "false verdicts": f"{summary.false_verdict_rate:.1%}",
        "half-width": f"{summary.median_half_width:.2f}",
        "HCL − baseline": f"{summary.true_difference:+.2f}",
        "baseline": f"{summary.baseline_accuracy:.2f}",
        "runs": f"{summary.run_count:.0f}",
        "at grid boundary": f"{summary.boundary_rate:.1%}",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cache_directory", type=Path)
    parser.add_argument("--studies", type=int, default=5000, help="studies for each procedure")
    options = parser.parse_args()
    if options.studies < 1:
        parser.error(f"--studies is {options.studies}, but must be at least 1")
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # the weights of inactive units decay to slow denormals
    keep_freed_memory()
    for task, overrides in TASKS.items():
        settings = load_settings(*OVERRIDES.split(), *overrides.split())
        setup = Setup(settings, choose_hardware(settings))
        table, rows = load_table(setup, options.cache_directory), []
        for name, procedure in PROCEDURES.items():
            summary = replay_studies(procedure, setup, table, options.studies)
            rows.append({"search": name} | format_summary(summary))
        counts = (f"{len(s):,} {name}" for name, s in setup.workload.dataset.splits.items())
        print(f"\n{task}: {', '.join(counts)} samples\n\n{as_markdown(rows)}", flush=True)


if __name__ == "__main__":
    main()
