"""Measured inference latency of a backbone, with and without early exit."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from hcl_bench.data.splitting import sample_stratified
from hcl_bench.evaluation.early_exit_forward import forward_with_early_exit
from hcl_bench.evaluation.measurement import ExitPoint
from hcl_bench.heads.network import HeadedNetwork
from hcl_bench.heads.tracing import get_main_tensor, use_eval_mode
from hcl_bench.inputs import Inputs, call_model
from hcl_bench.training.predictions import get_evaluation_batch_size
from hcl_bench.training.splits import Splits

REPEAT_COUNT = 2  # the first pass also selects kernels for new batch sizes
MAX_COST_FRACTION = 0.05  # of one forward pass over all splits
MIN_SAMPLE_COUNT = 8


def measure_exit_latencies(
    network: HeadedNetwork, curve: Sequence[ExitPoint], data: Splits, batch_size: int
) -> list[ExitPoint]:
    """Return `curve` with the latencies per sample on a subset of the test split."""
    thresholds = dict.fromkeys(point.threshold for point in curve)
    pass_count = REPEAT_COUNT * (len(thresholds) + 1)
    size = max(MIN_SAMPLE_COUNT, int(MAX_COST_FRACTION * sum(map(len, data)) / pass_count))
    subset = data.test.select_samples(sample_stratified(data.test.labels.cpu().numpy(), size, 0))
    batches = [x for x, _ in subset.iterate_batches(get_evaluation_batch_size(subset, batch_size))]

    def measure_latency(forward: Callable[..., Any]) -> float:
        seconds = min(_time_forward(forward, batches) for _ in range(REPEAT_COUNT))
        return 1000 * seconds / len(subset)

    device = data.test.hardware.device
    torch.get_device_module(device).synchronize(device)  # other runs' streams would slow it
    with use_eval_mode(network):
        backbone_latency = measure_latency(network.backbone)
        latencies = {
            threshold: measure_latency(partial(forward_with_early_exit, network, threshold))
            for threshold in thresholds
        }
    return [
        replace(point, latency_ms=latencies[point.threshold], backbone_latency_ms=backbone_latency)
        for point in curve
    ]


def _time_forward(forward: Callable[..., Any], batches: Sequence[Inputs]) -> float:
    start = time.perf_counter()
    for batch in batches:
        get_main_tensor(call_model(forward, batch)).cpu()  # the copy waits for the device
    return time.perf_counter() - start
