"""Training runs to their end, alone or stacked, with checkpoints, curves and progress."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from hcl_bench.console import create_progress_bar, log_message
from hcl_bench.execution.coroutines import Coroutine, Resume
from hcl_bench.execution.task import Task
from hcl_bench.execution.tensorboard import open_curve_writer
from hcl_bench.execution.workload import Workload
from hcl_bench.storage import checkpoints
from hcl_bench.storage.checkpoints import ResumeCheckpoint
from hcl_bench.storage.provenance import Stopwatch
from hcl_bench.storage.serialization import CorruptFileError
from hcl_bench.storage.store import RESUME_FILENAME
from hcl_bench.training.state import TrainingState
from hcl_bench.training.trainer import Trainer


class RunSession:
    """The `Trainer` of a task, resumed from the checkpoint in `directory` if there is one."""

    def __init__(self, task: Task, workload: Workload, directory: Path) -> None:
        self.task, self.workload, self.directory = task, workload, directory
        self.stopwatch, run = Stopwatch(), task.run
        network = workload.build_network(task.config, run.seed)
        splits = workload.get_splits(run.data.validation_seed)
        state = self._load_state()
        self.stopwatch.restart()
        self.trainer = Trainer(network, splits, task.config.recipe, run.seed, state)
        self.stopwatch.record_interval("training")
        self._last_save_time = time.perf_counter()

    @property
    def epoch_count(self) -> int:
        return len(self.trainer.state.history)

    def finish_epoch(self, enqueue_seconds: float) -> None:
        """Validate the enqueued epoch, and save a checkpoint if one is due."""
        workload, state, stopwatch = self.workload, self.trainer.state, self.stopwatch
        stopwatch.seconds["training"] += enqueue_seconds
        stopwatch.restart()
        self.trainer.finish_epoch()
        stopwatch.record_interval("training")
        is_due = time.perf_counter() - self._last_save_time >= workload.settings.checkpoint_seconds
        if is_due and not state.has_diverged:
            digests = workload.get_training_digests(self.task.run.data.validation_seed)
            class_names = workload.dataset.class_names
            checkpoint = ResumeCheckpoint(state, stopwatch.seconds, digests, class_names)
            checkpoints.save_resume_checkpoint(self.directory, checkpoint)
            self._last_save_time = time.perf_counter()
            stopwatch.record_interval("checkpoints")

    def _load_state(self) -> TrainingState:
        if not (self.directory / RESUME_FILENAME).exists():
            return TrainingState()
        try:
            checkpoint = checkpoints.load_resume_checkpoint(self.directory)
        except CorruptFileError as error:
            log_message(f"Warning: {error}, so that run starts again")
            return TrainingState()
        self.stopwatch.seconds.update(checkpoint.seconds)
        log_message(f"Resuming {self.task} after epoch {len(checkpoint.state.history)}")
        return checkpoint.state


def train_sessions(
    sessions: Sequence[RunSession], stack: Sequence[Task], on_epoch: Callable[[int], None]
) -> Coroutine[None]:
    """Train `sessions`, which are some or all of the tasks in `stack`, until all have finished."""
    workload, recipe = sessions[0].workload, stack[0].run.recipe
    title = f"{workload.dataset.name} {workload.settings.model.name}"
    rows = {task.trial: row for row, task in enumerate(stack)}
    trainers = {session.task.trial: session.trainer for session in sessions}
    methods = [task.config.method for task in stack]
    stacked_step = (
        Trainer.stack_steps([*map(trainers.get, rows)], methods) if len(stack) > 1 else None
    )
    with ExitStack() as exit_stack:
        progress_bar = exit_stack.enter_context(
            create_progress_bar(total=recipe.epochs + recipe.closing_epochs)
        )
        curve_writers = {
            session: exit_stack.enter_context(
                open_curve_writer(
                    f"{title} {session.task} {session.task.run.id}", workload.settings
                )
            )
            for session in sessions
        }
        while active := [session for session in sessions if not session.trainer.is_finished]:
            # A killed stack may have saved some runs at a later epoch, and those wait.
            epoch = min(session.epoch_count for session in active)
            active = [session for session in active if session.epoch_count == epoch]
            start_time = time.perf_counter()
            if stacked_step:
                members = {rows[session.task.trial]: session.trainer for session in active}
                Trainer.enqueue_stacked_epoch(stacked_step, members)
            else:
                for _ in active[0].trainer.iterate_launches():
                    yield Resume.IMMEDIATELY
            yield Resume.AFTER_ENQUEUED_WORK
            enqueue_seconds = (time.perf_counter() - start_time) / len(active)
            for session in active:
                session.finish_epoch(enqueue_seconds)
                curve_writers[session](session.trainer.state.history)
            on_epoch(len(active[0].trainer.state.main.history))
            progress_bar.update(epoch + 1 - progress_bar.n)
