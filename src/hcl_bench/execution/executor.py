"""Executing one task: reuse, resume or train its run, then evaluate and store it."""

import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch
from filelock import FileLock, Timeout

from hcl_bench.console import log_message
from hcl_bench.errors import UserError
from hcl_bench.evaluation.measurement import EvaluationConfig
from hcl_bench.evaluation.run_evaluation import evaluate_run
from hcl_bench.execution.coroutines import Coroutine
from hcl_bench.execution.run_session import RunSession, train_sessions
from hcl_bench.execution.task import Task
from hcl_bench.execution.workload import Workload
from hcl_bench.inputs import map_inputs
from hcl_bench.methods.supervised import SupervisedNetwork
from hcl_bench.storage import checkpoints
from hcl_bench.storage.checkpoints import FinalWeights
from hcl_bench.storage.provenance import Stopwatch, collect_provenance
from hcl_bench.storage.record import Record
from hcl_bench.storage.run import Run
from hcl_bench.storage.serialization import CorruptFileError
from hcl_bench.storage.store import WEIGHTS_FILENAME, Store, StoredRun

TaskResults = list[tuple[Task, Record]]


@dataclass(frozen=True)
class Executor:
    """Does the least work that produces a task's record."""

    workload: Workload
    evaluation_config: EvaluationConfig
    store: Store
    command: str = ""
    on_epoch: Callable[[int], None] = lambda epoch_count: None
    is_interleaved: bool = False

    def find_complete_record(self, task: Task) -> Record | None:
        """Return the stored record if no work is left. Only a failed run is retried."""
        record = self.store.read(task.run.id)
        return record if record and self._is_complete(task, record) else None

    def needs_training(self, task: Task) -> bool:
        previous = self._find_previous_run(task)
        return not previous or not (
            self._is_complete(task, previous.record) or _has_valid_weights(previous.directory)
        )

    def count_completed_epochs(self, task: Task) -> int:
        """Count the epochs that resuming skips, including those cut by early stopping."""
        try:
            state = checkpoints.load_resume_checkpoint(self._get_directory(task)).state
        except CorruptFileError:  # or missing
            return 0
        closing_epochs = len(state.closing.history)
        return (
            task.run.recipe.epochs + closing_epochs if closing_epochs else len(state.main.history)
        )

    def try_run_tasks(self, stack: Sequence[Task]) -> Coroutine[TaskResults]:
        """Run the tasks of `stack` that are neither complete nor locked by another process."""
        with ExitStack() as locks:
            tasks = []
            for task in stack:
                with suppress(Timeout):
                    locks.enter_context(
                        self.store.get_run_lock(task.run.id).acquire(blocking=False)
                    )
                    tasks += [] if self.find_complete_record(task) else [task]
            if len(stack) > 1 and tasks and not any(map(self._find_previous_run, tasks)):
                try:
                    records = yield from self._train_runs(tasks, stack)
                except Exception as error:  # such as a branch on λ: each run then trains alone
                    if _should_propagate(error):
                        raise
                else:
                    for record in records:
                        self.store.write(record)
                    return list(zip(tasks, records, strict=True))
            results = []
            for task in tasks:
                record = yield from self._run_task(task)
                results.append((task, record))
            return results

    def record_failure(self, task: Task, error: str) -> Record:
        """Return a failed record, and store it unless that would replace a result."""
        provenance = collect_provenance(self.workload.hardware, self.command, Stopwatch())
        record = Record(run=task.run, status="failed", provenance=provenance, error=error)
        if not self._find_previous_run(task):
            self.store.write(record)
        return record

    def _run_task(self, task: Task) -> Coroutine[Record]:
        previous = self._find_previous_run(task, warn=True)
        try:
            record = self._reuse_run(task, previous) if previous else None
            record = record or (yield from self._train_runs([task], [task]))[0]
        except Exception as error:
            if _should_propagate(error) or previous:  # a failure must not replace a result
                raise
            return self.record_failure(task, traceback.format_exc())  # other runs continue
        if previous:  # other studies read these measurements
            measurements = previous.record.measurements | record.measurements
            record = replace(record, measurements=measurements)
        self.store.write(record)
        return record

    def _get_directory(self, task: Task) -> Path:
        return self.store.get_run_directory(task.run.id)

    def _find_previous_run(self, task: Task, warn: bool = False) -> StoredRun | None:
        return self.store.find_previous_run(task.run, self.workload.dataset.fingerprint, warn)

    def _is_complete(self, task: Task, record: Record) -> bool:
        if record.is_done and task.is_final:
            is_evaluated = self.evaluation_config.key in record.measurements
            return is_evaluated and not checkpoints.has_corrupt_weights(self._get_directory(task))
        return record.status != "failed"

    def _reuse_run(self, task: Task, previous: StoredRun) -> Record | None:
        if self._is_complete(task, previous.record):
            return previous.record
        if not (previous.directory / WEIGHTS_FILENAME).exists():
            return None
        try:
            weights = checkpoints.load_final_weights(previous.directory)
        except CorruptFileError as error:
            log_message(f"Warning: {error}, so that run starts again")
            return None
        if not task.is_reportable:
            log_message(f"Evaluating {task} from its stored weights")
        network = self.workload.build_network(task.config, task.run.seed)
        network.load_state_dict(weights.network)
        return self._evaluate_run(previous.record, network)

    def _train_runs(self, tasks: Sequence[Task], stack: Sequence[Task]) -> Coroutine[list[Record]]:
        sessions = [RunSession(task, self.workload, self._get_directory(task)) for task in tasks]
        yield from train_sessions(sessions, stack, self.on_epoch)
        return [self._finish_run(sessions.pop(0)) for _ in tasks]

    def _finish_run(self, session: RunSession) -> Record:
        task, stopwatch = session.task, session.stopwatch
        network, state = session.trainer.network, session.trainer.state
        provenance = collect_provenance(self.workload.hardware, self.command, stopwatch)
        record = Record(
            run=task.run,
            status="diverged" if state.has_diverged else "done",
            provenance=replace(provenance, is_interleaved=self.is_interleaved),
            history=state.main.history,
            closing_history=state.closing.history,
            best_epoch=None if state.has_diverged else state.main.best_epoch,
            monitored_output=network.monitored_output,
        )
        if state.has_diverged or not (task.is_final or task.is_reportable):
            return record
        session.trainer.load_best_weights()
        del session, state  # evaluation needs the memory of the optimizer and the CUDA graph
        if task.is_final:
            return self._evaluate_run(record, network)
        self._save_weights(task.run, network)  # it sees the test data only if it wins its search
        return record

    def _evaluate_run(self, record: Record, network: SupervisedNetwork) -> Record:
        workload, config, stopwatch = self.workload, self.evaluation_config, Stopwatch()
        stopwatch.seconds.update(record.provenance.seconds)
        splits = workload.get_splits(record.run.data.validation_seed)
        measurement = evaluate_run(
            network, splits, workload.dataset.levels, config, record.run.recipe.batch_size
        )
        stopwatch.record_interval("measuring")
        self._save_weights(record.run, network)
        stopwatch.record_interval("checkpoints")
        provenance = replace(record.provenance, seconds=stopwatch.seconds)
        return replace(record, measurements={config.key: measurement}, provenance=provenance)

    def _save_weights(self, run: Run, network: SupervisedNetwork) -> None:
        workload, vector_directory = self.workload, self.store.word_vectors
        preprocessing, _ = workload.encoded
        if vectors := preprocessing.vectors:  # large, so all runs share one copy
            vector_directory.mkdir(exist_ok=True)
            with FileLock(vector_directory / ".lock"):
                if not (vector_directory / f"{vectors.key}.npz").exists():
                    vectors.save(vector_directory)
        has_fixed_shape = bool(preprocessing.input_shape)
        weights = FinalWeights(
            network={name: value.cpu() for name, value in network.state_dict().items()},
            trained_on=workload.get_training_digests(run.data.validation_seed),
            class_names=workload.dataset.class_names,
            groups={level.name: level.groups for level in workload.dataset.levels},
            mean=preprocessing.mean,
            std=preprocessing.std,
            word_vectors=vectors.key if vectors else None,
            table=asdict(preprocessing.table) if preprocessing.table else None,
            example=None if has_fixed_shape else map_inputs(torch.ones_like, workload.example),
            stored_size=preprocessing.stored_size,
            columns=preprocessing.columns,
            table_path=preprocessing.table_path,
            image_directory=preprocessing.image_directory,
        )
        checkpoints.save_final_weights(self.store.get_run_directory(run.id), weights)


def _should_propagate(error: Exception) -> bool:
    """Return True if `error` is no failure of a run, like the one submitit raises at a timeout."""
    return isinstance(error, UserError) or type(error).__module__.startswith("submitit.")


def _has_valid_weights(directory: Path) -> bool:
    is_present = (directory / WEIGHTS_FILENAME).exists()
    return is_present and not checkpoints.has_corrupt_weights(directory)
