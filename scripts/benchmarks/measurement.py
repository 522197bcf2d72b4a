"""Timers and memory measurements. CPU memory is read from Linux's /proc."""

import ctypes
import gc
import re
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import torch
from torch.nn.functional import conv2d


def time_call(workload):
    """Return the seconds that `workload()` takes, including its queued CUDA kernels."""
    time.sleep(0.1)  # a DataLoader's workers, still prefetching, must not slow this call
    start = time.perf_counter()
    workload()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def time_python(*arguments, exit_code=0):
    """Return the seconds and the stdout of a new interpreter, which must end with `exit_code`."""
    start = time.perf_counter()
    result = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    if result.returncode != exit_code:
        raise RuntimeError(result.stdout + result.stderr)
    return time.perf_counter() - start, result.stdout


def time_interleaved(workloads, round_count):
    """Return each workload's median seconds over `round_count` rounds, after a warm-up round."""
    rounds = [
        {name: time_call(workload) for name, workload in workloads.items()}
        for _ in range(round_count + 1)
    ]
    return {name: median(seconds[name] for seconds in rounds[1:]) for name in workloads}


def measure_convolution_flop_rate(device, precision):
    """Return the FLOP/s of a large convolution, which is close to the hardware's maximum."""
    options = {"device": device, "dtype": getattr(torch, precision)}
    batch_size = 1024 if device.type == "cuda" else 16
    maps = torch.randn(batch_size, 256, 32, 32, **options).to(memory_format=torch.channels_last)
    kernel = torch.randn(256, 256, 3, 3, **options).to(memory_format=torch.channels_last)
    repeats = 20 if device.type == "cuda" else 1  # long enough for a GPU to leave its idle clock

    def run_convolutions():
        for _ in range(repeats):
            conv2d(maps, kernel, padding=1)

    # The minimum time, not the median: an underestimated rate would inflate every fraction of it.
    seconds = min(time_call(run_convolutions) for _ in range(15))
    return repeats * 2 * maps.numel() * 256 * 9 / seconds


def measure_resident_gb():
    """Return the resident set size, after returning freed memory to the system.

    Otherwise the next allocation would reuse that memory without increasing the size.
    """
    gc.collect()
    ctypes.CDLL("libc.so.6").malloc_trim(0)
    return _read_process_status_gb("VmRSS")


def measure_peak_gb(workload, device):
    """Return the peak memory on `device` during `workload()`, minus the memory in use before it."""
    if device.type == "cuda":
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        initial_bytes = torch.cuda.memory_allocated()
        workload()
        return (torch.cuda.max_memory_allocated() - initial_bytes) / 1e9
    initial_gb = measure_resident_gb()
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    workload()
    return _read_process_status_gb("VmHWM") - initial_gb


def format_time_and_memory(workload, device):
    """Run `workload()` once, and return its seconds and peak memory as a table cell."""
    start = time.perf_counter()
    peak_gb = measure_peak_gb(workload, device)
    return f"{time.perf_counter() - start:.1f} s, {peak_gb:.2f} GB added"


def to_table(measurements):
    return [{"Measure": name, "Result": value} for name, value in measurements.items()]


def _read_process_status_gb(key):
    return int(re.search(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e9
