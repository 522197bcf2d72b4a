"""A backend that interleaves several runs on one GPU, each on its own CUDA stream."""

import time
from dataclasses import dataclass, replace
from functools import cache

import torch

from hcl_bench.execution.coroutines import Coroutine, Resume
from hcl_bench.execution.executor import Executor, TaskResults
from hcl_bench.execution.task import Stack

IDLE_SECONDS = 2e-4


@dataclass
class _Slot[Result]:
    stream: torch.cuda.Stream
    coroutine: Coroutine[Result]
    resume: Resume = Resume.IMMEDIATELY


class StreamScheduler[Result]:
    """Advances coroutines in turn from one thread, so that no other work runs during a capture."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._slots: dict[int, _Slot[Result]] = {}

    def start_coroutine(self, index: int, coroutine: Coroutine[Result]) -> None:
        self._slots[index] = _Slot(_get_stream(self._device, index), coroutine)

    def collect_finished(self, timeout: float) -> dict[int, Result]:
        """Advance the coroutines until one returns or `timeout` seconds have passed."""
        deadline, caller_stream = time.perf_counter() + timeout, torch.cuda.current_stream()
        try:
            while time.perf_counter() < deadline:
                for index, slot in self._poll_ready_slots():
                    torch.cuda.set_stream(slot.stream)
                    try:
                        slot.resume = next(slot.coroutine)
                    except StopIteration as stop:
                        del self._slots[index]
                        return {index: stop.value}
        finally:
            torch.cuda.set_stream(caller_stream)
        return {}

    def close(self) -> None:
        for slot in self._slots.values():
            slot.stream.synchronize()  # its graph still uses the memory that closing frees
            slot.coroutine.close()

    def _poll_ready_slots(self) -> list[tuple[int, _Slot[Result]]]:
        ready = [
            (index, slot)
            for index, slot in self._slots.items()
            if slot.resume is Resume.IMMEDIATELY or slot.stream.query()
        ]
        if not ready:
            time.sleep(IDLE_SECONDS)
        return ready


class CudaStreamBackend:
    """Fills the gaps between one run's small kernels with the kernels of other runs."""

    def __init__(self, executor: Executor, size: int) -> None:
        self.executor, self.size = replace(executor, is_interleaved=True), size
        self.running: dict[int, Stack] = {}  # by slot
        self._scheduler = StreamScheduler[TaskResults](executor.workload.hardware.device)

    def submit_stack(self, stack: Stack) -> None:
        slot = min(set(range(self.size)) - set(self.running))
        self.running[slot] = stack
        self._scheduler.start_coroutine(slot, self.executor.try_run_tasks(stack))

    def collect_results(self, timeout: float) -> TaskResults:
        for slot, results in self._scheduler.collect_finished(timeout).items():
            del self.running[slot]
            return results
        return []

    def format_status(self) -> str:
        return ""

    def close(self) -> None:
        self._scheduler.close()


@cache
def _get_stream(device: torch.device, index: int) -> torch.cuda.Stream:
    """Torch has a pool of streams for each priority, so no graph is captured on these."""
    return torch.cuda.Stream(device, priority=-1)
