"""`make bench`: compare the speed of hcl_bench with that of plain PyTorch scripts.

    make bench ARGS="[studies] [tuned] [training] [photos] [reading] [gdv] [scaling] [report] ..."

A study is timed once. Shorter workloads alternate, and medians are reported. Use an idle machine.
"""

import argparse
import os
import tempfile
from pathlib import Path

import torch
from data_loading import benchmark_photos, benchmark_reading
from fixed_costs import benchmark_scaling, benchmark_startup
from gdv_speed import benchmark_gdv
from report_speed import benchmark_report
from stock_pytorch import LAYER_BUILDERS
from study_speed import benchmark_studies, benchmark_tuned_studies
from training_speed import benchmark_training

from hcl_bench.cli.config import load_settings
from hcl_bench.report.formats import as_markdown
from hcl_bench.training.hardware import choose_hardware, keep_freed_memory

# Each takes the options and a temporary directory, and returns a table. Its docstring is the title.
BENCHMARKS = {
    "studies": benchmark_studies,
    "tuned": benchmark_tuned_studies,
    "training": benchmark_training,
    "photos": benchmark_photos,
    "reading": benchmark_reading,
    "gdv": benchmark_gdv,
    "scaling": benchmark_scaling,
    "report": benchmark_report,
    "startup": benchmark_startup,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    names = ", ".join(BENCHMARKS)
    parser.add_argument("benchmarks", nargs="*", default=list(BENCHMARKS), help=names)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--models", nargs="+", choices=LAYER_BUILDERS, default=list(LAYER_BUILDERS))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--compile", action="store_true", help="time torch.compile")
    parser.add_argument(
        "--size",
        nargs=3,
        type=int,
        metavar=("TRAINING_SAMPLES", "EPOCHS", "SEEDS"),
        help="of the studies, in place of each model's default",
    )
    parser.add_argument(
        "--overrides", nargs="+", default=[], help="settings for the studies on images"
    )
    options = parser.parse_args()
    if unknown_names := set(options.benchmarks) - set(BENCHMARKS):
        parser.error(f"unknown benchmarks {sorted(unknown_names)}: choose from {names}")
    hardware = choose_hardware(load_settings(f"device={options.device}"))
    if options.compile and hardware.device.type != "cuda" and "training" in options.benchmarks:
        parser.error("--compile needs a GPU: on a CPU, compile=true compiles nothing")
    print(f"{hardware.name}, {os.cpu_count()} cores, torch {torch.__version__}")
    keep_freed_memory()  # as train.py does; the stock script gains from it too
    for name in options.benchmarks:
        with tempfile.TemporaryDirectory() as directory:
            table = BENCHMARKS[name](options, Path(directory))
        print(f"\n{BENCHMARKS[name].__doc__}\n\n{as_markdown(table)}", flush=True)


if __name__ == "__main__":
    main()
