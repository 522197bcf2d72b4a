"""Selecting the device, the precision and the fast paths, and configuring torch for them."""

import ctypes
import os
import platform
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch

from hcl_bench.console import log_message
from hcl_bench.errors import UserError, summarize_error
from hcl_bench.settings.schema import Settings
from hcl_bench.training.acceleration.switches import FastPathSwitches
from hcl_bench.training.acceleration.winograd import WinogradConvolutions

NVIDIA_DEVICE = Path("/dev/nvidia0")


@dataclass(frozen=True)
class Hardware(FastPathSwitches):
    """The device, and the fast paths that are enabled on it."""

    device: torch.device
    precision: str = "float32"

    @property
    def name(self) -> str:
        if self.device.type == "cuda":
            return torch.cuda.get_device_name(self.device)
        return f"{torch.cpu.get_capabilities().get('cpu_name', platform.machine())} CPU"

    def move_to_device[Network: torch.nn.Module](self, network: Network) -> Network:
        memory_format = torch.channels_last if self.channels_last else torch.contiguous_format
        return network.to(self.device, memory_format=memory_format)  # type: ignore[call-overload]

    @contextmanager
    def use_fast_paths(self) -> Iterator[None]:
        """Apply autocast and Winograd convolutions to a forward pass, where they are enabled."""
        is_bfloat16 = self.precision == "bfloat16"
        with (
            # Cached weight casts would become stale inside a CUDA graph.
            torch.autocast(self.device.type, torch.bfloat16, is_bfloat16, cache_enabled=False),
            WinogradConvolutions() if self.winograd else nullcontext(),
        ):
            yield


def choose_hardware(settings: Settings, slot: int = 0) -> Hardware:
    """Select the hardware. `slot` indexes this machine's concurrent jobs, to assign GPUs."""
    device = _select_device(settings.device, slot)
    fast_paths = settings.model.fast_paths
    cuda_graph = device.type == "cuda" and "cuda_graph" in fast_paths
    precision = settings.precision
    if precision == "auto":
        precision = "bfloat16" if "bfloat16" in fast_paths and _has_bfloat16(device) else "float32"
    return Hardware(
        device,
        precision,
        channels_last="channels_last" in fast_paths,
        winograd="winograd" in fast_paths and device.type == "cpu" and precision == "float32",
        cuda_graph=cuda_graph,
        compile=cuda_graph and settings.compile,
    )


@contextmanager
def configured_torch(settings: Settings, hardware: Hardware) -> Iterator[None]:
    """Set torch's global flags and restore them on exit, since launchers reuse processes."""
    threads, cudnn_benchmark = torch.get_num_threads(), torch.backends.cudnn.benchmark
    deterministic = torch.are_deterministic_algorithms_enabled()
    if hardware.device.type == "cuda":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # determinism needs it
        torch.cuda.set_device(hardware.device)
    # The momentum of a dead unit decays into denormal numbers, which many CPUs are slow at.
    _set_flush_denormal(True)
    torch.set_num_threads(settings.threads or threads)
    torch.backends.cudnn.benchmark = not settings.deterministic
    if deterministic != settings.deterministic:
        torch.use_deterministic_algorithms(settings.deterministic)
    try:
        yield
    finally:
        _set_flush_denormal(False)
        torch.set_num_threads(threads)
        torch.backends.cudnn.benchmark = cudnn_benchmark
        if deterministic != settings.deterministic:
            torch.use_deterministic_algorithms(deterministic)


def _set_flush_denormal(is_enabled: bool) -> None:
    """Set the mode of this thread, and restart OpenMP's threads, which inherit it when created."""
    torch.set_flush_denormal(is_enabled)
    if platform.libc_ver()[0] == "glibc":
        soft_pause = 1  # from omp.h
        ctypes.CDLL(None).omp_pause_resource_all(soft_pause)


def keep_freed_memory() -> None:
    """Stop glibc from returning large blocks to the OS, which costs page faults in every step.

    This lasts for the whole process, so the command line calls it and the library does not.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # from malloc.h
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 2**31 - 1)
        mallopt(mmap_max, 0)


def _select_device(name: str, slot: int) -> torch.device:
    gpu_count, gpu_error = (
        (0, None) if name == "cpu" else _count_usable_gpus(int(name.partition(":")[2] or slot))
    )
    if gpu_error and name != "auto":
        raise UserError(f"device is {name}, but {gpu_error}")
    if gpu_error:
        log_message(f"Training on the CPU: {gpu_error}")
    if name == "cpu" or (name == "auto" and not gpu_count):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or slot % max(gpu_count, 1))
    if index >= gpu_count:
        allowed = ", ".join(["auto", "cpu", *(f"cuda:{i}" for i in range(gpu_count))])
        raise UserError(f"device is {name}, but torch finds {gpu_count} GPUs: use {allowed}")
    return torch.device("cuda", index)


def _count_usable_gpus(index: int) -> tuple[int, str | None]:
    """Return the GPU count, and an error message if torch cannot use GPU `index`."""
    message = f"torch {torch.__version__} cannot use this GPU ({{}}): install a torch that fits it"
    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always")
        try:
            if torch.cuda.is_available():
                # An unsupported GPU fails at its first use.
                torch.ones(1, device=f"cuda:{index % torch.cuda.device_count()}").sum().item()
                return torch.cuda.device_count(), None
        except RuntimeError as error:
            return 0, message.format(summarize_error(error))
    if caught_warnings:  # such as a driver that is too old
        return 0, message.format(str(caught_warnings[0].message).split(". ")[0])
    if not torch.version.cuda and NVIDIA_DEVICE.exists():
        return 0, message.format("it was built without CUDA")
    return 0, None


def _has_bfloat16(device: torch.device) -> bool:
    """Return True for native bfloat16 support. Emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
