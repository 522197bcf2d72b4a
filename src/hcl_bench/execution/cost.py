"""Estimating a study's duration by timing a few training steps on this hardware."""

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import torch

from hcl_bench.console import format_duration
from hcl_bench.data.preprocessing.encoder import Preprocessing
from hcl_bench.errors import UserError, summarize_error
from hcl_bench.execution.coroutines import Coroutine, Resume
from hcl_bench.execution.cuda_streams import StreamScheduler
from hcl_bench.execution.executor import Executor
from hcl_bench.execution.resource_allocation import ResourceAllocation
from hcl_bench.execution.task import Task
from hcl_bench.execution.workload import Workload
from hcl_bench.files import compute_digest
from hcl_bench.storage.serialization import serialize
from hcl_bench.training.generators import RunGenerators
from hcl_bench.training.splits import DeviceSplit, Split
from hcl_bench.training.stacked_step import StackedStep
from hcl_bench.training.train_step import TrainStep

FORWARD_FRACTION = 1 / 3  # of a training step's work
TIMING_SECONDS = 0.15
TYPICAL_STACK_SIZE = 4
MAX_TIMED_STREAM_COUNT = 4
INTERLEAVED_STEP_COUNT = 30

_seconds_per_sample: dict[str, float] = {}  # keyed by everything that a step's work depends on


@dataclass(frozen=True)
class Cost:
    """The cost without early stopping. The maximum is for searches that reach `max_trials`."""

    stored_runs: int = 0
    runs: int = 0
    seconds: float = 0.0
    max_runs: int = 0
    max_seconds: float = 0.0
    serial_seconds: float = 0.0  # with one worker
    runs_with_patience: int = 0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(**{name: value + getattr(other, name) for name, value in vars(self).items()})

    @property
    def time(self) -> str:
        text = " to ".join(dict.fromkeys(map(format_duration, (self.seconds, self.max_seconds))))
        return f"{text}, or less where runs stop early" if self.runs_with_patience else text

    def __str__(self) -> str:
        if self.max_runs > self.runs:
            work = f"{self.runs} to {self.max_runs} to train, in about {self.time}"
            return f"{self.stored_runs} runs stored; {work}"
        work = f"{self.runs} to train, in about {self.time}" if self.runs else "nothing to train"
        return f"{self.stored_runs + self.runs} runs, {self.stored_runs} stored; {work}"


def estimate_cost(
    executor: Executor,
    tasks: Sequence[Task],
    expected_tasks: Sequence[Task],
    possible_tasks: Sequence[Task],
    resources: ResourceAllocation,
) -> Cost:
    """Price the unfinished `tasks`, and the placeholders for tasks that await a search."""
    tasks = list({task.run.id: task for task in tasks}.values())  # a final run may be a trial
    workload, pending = executor.workload, list(filter(executor.needs_training, tasks))
    # Streams compete for one GPU, so they count as one worker whose steps are timed together.
    worker_count = 1 if resources.uses_streams else resources.workers
    stream_count = min(resources.workers, MAX_TIMED_STREAM_COUNT) if resources.uses_streams else 1
    estimate_seconds = partial(_estimate_seconds, workload, stream_count)
    certain = [estimate_seconds(task, executor.count_completed_epochs(task)) for task in pending]
    certain += map(estimate_seconds, expected_tasks)
    worst_case = [*certain, *map(estimate_seconds, possible_tasks)]
    return Cost(
        stored_runs=len(tasks) - len(pending),
        runs=len(certain),
        seconds=_compute_makespan(certain, worker_count),
        max_runs=len(worst_case),
        max_seconds=_compute_makespan(worst_case, worker_count),
        serial_seconds=sum(certain),
        runs_with_patience=sum(bool(t.run.recipe.patience) for t in (*pending, *expected_tasks)),
    )


def _compute_makespan(durations: list[float], worker_count: int) -> float:
    end_times = [0.0] * worker_count
    for duration in durations:
        end_times[end_times.index(min(end_times))] += duration
    return max(end_times)


def _estimate_seconds(
    workload: Workload, stream_count: int, task: Task, completed_epochs: int = 0
) -> float:
    settings, run, recipe = workload.settings, task.run, task.run.recipe
    train_size, validation_size, test_size = map(len, workload.dataset.splits.values())
    batch_size = min(recipe.batch_size, train_size)
    epoch_samples = math.ceil(train_size / batch_size) * batch_size
    epoch_samples += round(FORWARD_FRACTION * validation_size)
    main_epochs = max(0, recipe.epochs - completed_epochs)
    closing_epochs = max(0, recipe.epochs + recipe.closing_epochs - completed_epochs - main_epochs)
    sample_count = epoch_samples * (main_epochs + FORWARD_FRACTION * closing_epochs)
    if task.is_final:
        subset_size = min(settings.gdv_samples, test_size)
        subset_size += min(3 * settings.probe_samples // 2, train_size)
        sample_count += FORWARD_FRACTION * (train_size + 2 * test_size + 2 * subset_size)

    key = compute_digest(
        [
            list(map(serialize, (run.model, run.numerics, *run.heads))),
            [run.method.target, run.data.input_shape or run.data.fingerprint],
            [
                batch_size,
                recipe.optimizer,
                torch.get_num_threads(),
                task.is_stackable,
                stream_count,
            ],
        ]
    )
    if key not in _seconds_per_sample:
        with RunGenerators(workload.hardware.device, 0).activate():
            seconds = (
                _time_step(workload, task, batch_size)
                if stream_count == 1
                else _time_interleaved_steps(workload, task, batch_size, stream_count)
            )
        _seconds_per_sample[key] = seconds / batch_size
    return sample_count * _seconds_per_sample[key]


def _time_step(workload: Workload, task: Task, batch_size: int) -> float:
    step = _build_timing_step(workload, task, batch_size)
    batch = step.sample_batches(seed=[0])[:1]

    def measure_mean_seconds(step_count: int, stack_size: int = 1) -> float:
        batches, schedule = batch.expand(step_count, -1, -1), torch.zeros(step_count, 2)
        start_time = time.perf_counter()
        if stack_size == 1:
            step.enqueue_steps(batches, schedule)
        else:
            stacked_step = StackedStep([step] * stack_size, [task.config.method] * stack_size)
            stacked_step.enqueue_steps(batches, dict.fromkeys(range(stack_size), schedule))
        step.read_mean_losses()
        return (time.perf_counter() - start_time) / step_count / stack_size

    try:
        cold_seconds = measure_mean_seconds(1)
    except RuntimeError as error:
        raise UserError(
            f"model {workload.settings.model.name} cannot take a training step: "
            f"{summarize_error(error)}"
        ) from error
    if task.is_stackable:
        with suppress(Exception):  # the executor then trains each trial alone too
            return min(measure_mean_seconds(count, TYPICAL_STACK_SIZE) for count in (1, 10))
    warm_seconds = measure_mean_seconds(1)
    if cold_seconds > 1:
        return warm_seconds
    return measure_mean_seconds(min(100, math.ceil(TIMING_SECONDS / warm_seconds)))


def _time_interleaved_steps(
    workload: Workload, task: Task, batch_size: int, stream_count: int
) -> float:
    steps = [_build_timing_step(workload, task, batch_size) for _ in range(stream_count)]
    batches = steps[0].sample_batches(seed=[0])[:1].expand(INTERLEAVED_STEP_COUNT, -1, -1)

    def run_steps(step: TrainStep) -> Coroutine[None]:
        for _ in step.iterate_launches(batches, torch.zeros(len(batches), 2)):
            yield Resume.IMMEDIATELY
        yield Resume.AFTER_ENQUEUED_WORK

    scheduler = StreamScheduler[None](workload.hardware.device)
    torch.cuda.synchronize()
    start_time = time.perf_counter()
    for index, step in enumerate(steps):
        scheduler.start_coroutine(index, run_steps(step))
    for _ in steps:
        scheduler.collect_finished(timeout=math.inf)
    return (time.perf_counter() - start_time) / len(batches) / stream_count


def _build_timing_step(workload: Workload, task: Task, batch_size: int) -> TrainStep:
    network = workload.build_network(task.config, seed=0).train()
    return TrainStep(network, _make_timing_split(workload, batch_size), task.run.recipe)


def _make_timing_split(workload: Workload, batch_size: int) -> Split:
    """Use noise if samples have a fixed shape, so that a dry run does not fit Word2Vec."""
    if not (shape := workload.dataset.input_shape):
        return workload.get_splits().train
    class_count = len(workload.dataset.class_names)
    labels = torch.arange(batch_size) % class_count
    labels[0] = class_count - 1  # balanced class weights are sized by the largest label
    noise = torch.randn(batch_size, *shape[1:], shape[0])
    return DeviceSplit(noise, labels, Preprocessing(shape), workload.hardware)
