"""Capturing a training step as a CUDA graph, which replays without running Python."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

STEP_CHUNK_SIZE = 64

_capture_streams: list[torch.cuda.Stream] = []
_streams_by_graph: WeakKeyDictionary["StepGraph", torch.cuda.Stream] = WeakKeyDictionary()


class StepGraph:
    """A graph of `run_step(batch, lr, progress)`. The caller must undo the warm-up steps.

    The graph reads its arguments at a step index that it increments on the device, so a step is
    one launch. It draws from the CUDA generator state that is active during the capture.
    """

    def __init__(
        self,
        run_step: Callable[[Tensor, Tensor, Tensor], None],
        example_batch: Tensor,
        layers_to_compile: Sequence[nn.Module],
    ) -> None:
        device = example_batch.device
        self._batches = example_batch.expand(STEP_CHUNK_SIZE, -1, -1).clone()
        self._schedule = torch.zeros(STEP_CHUNK_SIZE, 2, device=device)
        self._step_index = torch.zeros(1, dtype=torch.long, device=device)

        def run_next_step() -> None:
            batch, row = (
                table.index_select(0, self._step_index)[0]
                for table in (self._batches, self._schedule)
            )
            run_step(batch, *row)
            self._step_index += 1

        self._graph = torch.cuda.CUDAGraph()
        stream = _streams_by_graph[self] = _find_unused_stream(device)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream), _compile_layers(layers_to_compile):
            for _ in range(2):  # cuDNN's tuning and any compiling must finish before the capture
                run_next_step()
            with _disable_garbage_collection(), torch.cuda.graph(self._graph, stream=stream):
                run_next_step()
        torch.cuda.current_stream().wait_stream(stream)

    def iterate_replays(self, batches: Tensor, schedule: Tensor) -> Iterator[None]:
        """Launch a step for each batch on the current stream, and yield after each launch."""
        schedule = schedule.to(self._schedule.device)
        for start in range(0, len(batches), STEP_CHUNK_SIZE):
            rows = slice(start, start + STEP_CHUNK_SIZE)
            step_count = len(batches[rows])
            self._batches[:step_count], self._schedule[:step_count] = batches[rows], schedule[rows]
            self._step_index.zero_()
            for _ in range(step_count):
                self._graph.replay()
                yield


def _find_unused_stream(device: torch.device) -> torch.cuda.Stream:
    """Return a stream that no live graph was captured on.

    cuBLAS has one workspace for each stream, which concurrent replays must not share.
    """
    for stream in _capture_streams:
        if stream.device == device and stream not in _streams_by_graph.values():
            return stream
    _capture_streams.append(torch.cuda.Stream(device))
    return _capture_streams[-1]


@contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    """Destroying an old graph during a capture would invalidate the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def _compile_layers(layers: Sequence[nn.Module]) -> Iterator[None]:
    """Compile each layer separately, so that runs with different heads share the compiled code."""
    if not layers:
        yield
        return
    for layer in layers:
        layer.forward = torch.compile(layer.forward, dynamic=False)
    try:
        with torch._dynamo.config.patch(recompile_limit=256):
            yield
    finally:
        for layer in layers:
            del layer.forward
