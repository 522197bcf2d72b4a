"""Backends that run tasks: in this process, or concurrently in worker processes."""

import os
import shutil
import signal
import threading
import time
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import torch
from loky import BrokenProcessPool, ProcessPoolExecutor

from hcl_bench.console import disable_progress_bars, log_message
from hcl_bench.execution.coroutines import run_to_completion
from hcl_bench.execution.cuda_streams import CudaStreamBackend
from hcl_bench.execution.executor import Executor, TaskResults
from hcl_bench.execution.resource_allocation import get_memory_limit
from hcl_bench.execution.shared_memory import read_shared_object, share_object
from hcl_bench.execution.task import Stack
from hcl_bench.training.hardware import configured_torch, keep_freed_memory

WORKER_DIED_MESSAGE = "Its worker died twice. If memory ran out, lower workers or batch_size."


class InProcessBackend:
    """Runs the submitted stack inside `collect_results`."""

    size = 1

    def __init__(self, executor: Executor) -> None:
        self.executor = executor
        self.running: dict[int, Stack] = {}

    def submit_stack(self, stack: Stack) -> None:
        self.running[0] = stack

    def collect_results(self, timeout: float) -> TaskResults:
        return run_to_completion(self.executor.try_run_tasks(self.running.pop(0)))

    def format_status(self) -> str:
        return ""

    def close(self) -> None:
        """Do nothing: this backend holds no resources."""


class ProcessPoolBackend:
    """Gives each worker its own pool, so that its death does not break the other workers."""

    def __init__(self, executor: Executor, size: int, threads: int) -> None:
        self.executor, self.size, self.threads = executor, size, threads
        self.running: dict[int, Stack] = {}  # by slot
        self._slots: dict[Future, int] = {}
        self._pools: dict[int, ProcessPoolExecutor] = {}
        self._retried_run_ids: set[str] = set()
        self._exit_stack = ExitStack()
        self._directory = self._exit_stack.enter_context(share_object(executor))
        self._epoch_counts = np.memmap(self._directory / "epochs", np.int32, "w+", shape=size)

    def submit_stack(self, stack: Stack) -> None:
        slot = min(set(range(self.size)) - set(self.running))
        if slot not in self._pools:
            env = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(self.threads))
            # A final run needs more memory than a trial, which loky would treat as a leak.
            env["LOKY_MAX_MEMORY_LEAK_SIZE"] = str(get_memory_limit() / self.size / 2)
            self._pools[slot] = ProcessPoolExecutor(
                1, initializer=_initialize_worker, initargs=(os.getpid(), self._directory), env=env
            )
        self.running[slot], self._epoch_counts[slot] = stack, 0
        future = self._pools[slot].submit(
            _run_in_worker, self._directory, slot, self.threads, stack
        )
        self._slots[future] = slot

    def collect_results(self, timeout: float) -> TaskResults:
        results: TaskResults = []
        for future in wait(self._slots, timeout, FIRST_COMPLETED).done:
            slot = self._slots.pop(future)
            stack = self.running.pop(slot)
            try:
                results += future.result()
            except BrokenProcessPool as error:
                self._pools.pop(slot).shutdown()
                if stack[0].run.id in self._retried_run_ids:
                    message = f"{error}\n{WORKER_DIED_MESSAGE}"
                    results += [(t, self.executor.record_failure(t, message)) for t in stack]
                else:
                    log_message(
                        f"A worker died in {stack[0]}, which resumes from its last checkpoint"
                    )
                    self._retried_run_ids.add(stack[0].run.id)
                    self.submit_stack(stack)
        return results

    def format_status(self) -> str:
        counts = (
            f"{self._epoch_counts[s]}/{t[0].run.recipe.epochs}" for s, t in self.running.items()
        )
        return f"epochs {' '.join(counts)}"

    def close(self) -> None:
        """Kill the workers. This is safe: writes are atomic, and the OS releases their locks."""
        for pool in self._pools.values():
            pool.shutdown(kill_workers=True)
        self._exit_stack.close()


Backend = InProcessBackend | ProcessPoolBackend | CudaStreamBackend


def _initialize_worker(parent_pid: int, directory: Path) -> None:
    def exit_with_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.2)
        shutil.rmtree(directory, ignore_errors=True)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C and stops the workers
    threading.Thread(target=exit_with_parent, daemon=True).start()
    disable_progress_bars()
    keep_freed_memory()


@cache
def _load_executor(directory: Path, slot: int) -> Executor:
    executor: Executor = read_shared_object(directory)
    workload, epoch_counts = executor.workload, np.memmap(directory / "epochs", np.int32, "r+")
    if workload.hardware.device.type == "cuda" and ":" not in workload.settings.device:
        index = (workload.hardware.device.index + slot) % torch.cuda.device_count()
        workload.hardware = replace(workload.hardware, device=torch.device("cuda", index))
    return replace(executor, on_epoch=epoch_counts[slot : slot + 1].fill)


def _run_in_worker(directory: Path, slot: int, threads: int, stack: Stack) -> TaskResults:
    executor = _load_executor(directory, slot)
    workload = executor.workload
    with configured_torch(replace(workload.settings, threads=threads), workload.hardware):
        return run_to_completion(executor.try_run_tasks(stack))
