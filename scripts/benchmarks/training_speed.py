"""Training throughput of hcl_bench and of a stock PyTorch script."""

import sys
from functools import partial

from measurement import measure_convolution_flop_rate, measure_peak_gb, time_interleaved
from stock_pytorch import StockTrainer
from workloads import BATCH_SIZE, count_step_flops, create_noise_setup, create_training_workload

from hcl_bench.training.hardware import configured_torch

SAMPLE_COUNT = 20_000
CPU_STEP_COUNTS = {"lenet5": 60, "hinton": 4, "resnet18": 1}  # in one timed call
CUDA_STEP_COUNT = 100


def benchmark_training(options, directory):
    """Time HCL training with augmentation, at batch size 128."""
    models = [model for model in options.models if model in CPU_STEP_COUNTS]
    return [row for model in models for row in _benchmark_model(model, options, directory)]


def _benchmark_model(model, options, directory):
    print(f"Timing {model}", file=sys.stderr)
    setups = _create_setups(model, options, directory)
    setup = setups["default"]
    device = setup.workload.hardware.device
    step_count = CUDA_STEP_COUNT if device.type == "cuda" else CPU_STEP_COUNTS[model]
    precisions = {"stock": "float32"} | {
        name: s.workload.hardware.precision for name, s in setups.items()
    }

    stock = StockTrainer(setup, BATCH_SIZE)
    stock.select_worker_count(step_count)
    workloads = {"stock": partial(stock.train, step_count)}
    peak_gb = {"stock": measure_peak_gb(workloads["stock"], device)}

    def create_and_run_workload(name):  # both count toward the peak memory
        workloads[name] = create_training_workload(setups[name], "hcl", step_count)
        workloads[name]()

    with configured_torch(setup.workload.settings, setup.workload.hardware):
        for name in setups:
            peak_gb[name] = measure_peak_gb(partial(create_and_run_workload, name), device)
        seconds = time_interleaved(workloads, options.rounds)
        head_overhead = _measure_head_overhead(setup, step_count, options.rounds)
        max_rates = {p: measure_convolution_flop_rate(device, p) for p in set(precisions.values())}
    flops = step_count * count_step_flops(setup)
    for name, precision in precisions.items():
        yield {
            "Model": model,
            "Path": f"stock, {stock.worker_count} workers" if name == "stock" else name,
            "Precision": precision,
            "Images/s": f"{step_count * BATCH_SIZE / seconds[name]:,.0f}",
            "Against stock": f"{seconds['stock'] / seconds[name]:.2f}×",
            "HCL over baseline": f"{head_overhead:.2f}×" if name == "default" else "",
            "Fraction of a large convolution's FLOP/s": (
                f"{flops / seconds[name] / max_rates[precision]:.0%}"
            ),
            "Peak GB added": f"{peak_gb[name]:.2f}",
        }


def _create_setups(model, options, directory):
    """Return the default setup, and one for each fast path that can be toggled, by row name."""
    overrides = (f"model={model}", f"device={options.device}", "augment=true")
    create_setup = partial(create_noise_setup, directory, SAMPLE_COUNT, *overrides)
    setups = {"default": create_setup()}
    if setups["default"].workload.hardware.precision != "float32":
        setups["float32"] = create_setup("precision=float32")
    if setups["default"].workload.hardware.winograd:
        setups["no Winograd"] = create_setup("model.fast_paths=[channels_last]")
    if options.compile and model != "lenet5":
        setups["compiled"] = create_setup("compile=true")
    return setups


def _measure_head_overhead(setup, step_count, round_count):
    """Return HCL's step time divided by the baseline's.

    The ratio is near 1 and smaller than the machine's drift, so it takes many short rounds.
    """
    chunk_count = min(step_count, 6)
    workloads = {
        variant: create_training_workload(setup, variant, step_count // chunk_count)
        for variant in setup.variants
    }
    seconds = time_interleaved(workloads, round_count * chunk_count)
    return seconds["hcl"] / seconds["baseline"]
