"""Allocating the machine's cores and GPUs to the runs of a study."""

from dataclasses import dataclass
from pathlib import Path

import loky
import psutil
import torch

from hcl_bench.execution.workload import Workload
from hcl_bench.heads.tracing import Trace

CGROUP_ROOT, PROCESS_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
USABLE_MEMORY_FRACTION = 0.7
PROCESS_BYTES = 0.6e9  # Python with torch
STREAM_BYTES = 0.5e9  # cuBLAS and cuDNN workspaces
DEFAULT_STREAM_COUNT = 8
MAX_STREAM_COUNT = 16  # torch has 32 distinct streams, and a run may briefly hold two graphs
WEIGHT_COPY_COUNT = 6  # with gradients, optimizer state, the best epoch and a checkpoint


@dataclass(frozen=True)
class ResourceAllocation:
    """`threads` never depends on `workers`, because it changes how sums are rounded."""

    workers: int
    threads: int
    uses_streams: bool = False  # whether the workers are CUDA streams of one process


def allocate_resources(workload: Workload, trace: Trace, run_count: int) -> ResourceAllocation:
    """Prefer many single-threaded runs, up to `run_count`, to one multi-threaded run."""
    settings, core_count = workload.settings, min(torch.get_num_threads(), loky.cpu_count())
    if workload.hardware.device.type == "cuda":
        max_workers = 1 if ":" in settings.device else torch.cuda.device_count()
        if max_workers == 1 and workload.hardware.cuda_graph:
            stream_count = _count_streams(workload, trace, run_count)
            return ResourceAllocation(
                stream_count, settings.threads or core_count, stream_count > 1
            )
    elif settings.threads:
        max_workers = 1
    else:
        run_bytes = PROCESS_BYTES + _estimate_run_bytes(workload, trace)
        usable_bytes = USABLE_MEMORY_FRACTION * get_memory_limit()
        max_workers = min(core_count, int(usable_bytes / run_bytes))
    max_workers = max(1, min(max_workers, run_count))
    workers = max_workers if settings.workers == "auto" else settings.workers
    return ResourceAllocation(workers, settings.threads or max(1, core_count // max_workers))


def get_memory_limit() -> int:
    """Return the physical memory in bytes, or the lower cgroup limit that Docker or Slurm set."""
    limits = [psutil.virtual_memory().total]
    for line in PROCESS_CGROUPS.read_text().splitlines() if PROCESS_CGROUPS.exists() else []:
        _, controllers, group = line.split(":", 2)
        filename = "memory.limit_in_bytes" if controllers else "memory.max"  # cgroup v1 or v2
        for ancestor in (relative := Path(group.lstrip("/")), *relative.parents):
            path = CGROUP_ROOT / controllers / ancestor / filename
            if path.exists() and (limit := path.read_text().strip()).isdigit():
                limits.append(int(limit))
    return min(limits)


def _count_streams(workload: Workload, trace: Trace, run_count: int) -> int:
    if workload.settings.workers != "auto":
        return min(workload.settings.workers, MAX_STREAM_COUNT)
    free_bytes, _ = torch.cuda.mem_get_info(workload.hardware.device)
    run_bytes = STREAM_BYTES + _estimate_run_bytes(workload, trace)
    fitting_count = int(USABLE_MEMORY_FRACTION * free_bytes / run_bytes)
    return max(1, min(DEFAULT_STREAM_COUNT, run_count, fitting_count))


def _estimate_run_bytes(workload: Workload, trace: Trace) -> float:
    """Return an upper estimate of one run's peak memory, in training or in evaluation."""
    settings, dataset = workload.settings, workload.dataset
    outputs = (call.output for calls in trace.calls.values() for call in calls)
    widths = [output.numel() / 2 for output in outputs if output is not None]  # traced at batch 2
    training = sum(widths) * min(settings.recipe.batch_size, len(dataset.train))
    sample_count = max(min(settings.gdv_samples, len(dataset.test)), 1.5 * settings.probe_samples)
    evaluation = 2 * max(widths) * min(sample_count, len(dataset.train))
    weights = WEIGHT_COPY_COUNT * sum(weight.numel() for weight in trace.model.parameters())
    replicate_bytes = getattr(dataset.train.inputs, "nbytes", 0) * (
        settings.search_scope == "per_seed"
    )
    return replicate_bytes + 4 * (weights + max(training, evaluation))
