"""The study loop: run the planned tasks and plan again, until no task is pending."""

import math
import time
from contextlib import AbstractContextManager, closing
from dataclasses import replace
from functools import cached_property

from filelock import FileLock

from hcl_bench.console import create_progress_bar, format_duration, log_message
from hcl_bench.execution.backends import Backend, InProcessBackend, ProcessPoolBackend
from hcl_bench.execution.cost import Cost, estimate_cost
from hcl_bench.execution.cuda_streams import CudaStreamBackend
from hcl_bench.execution.executor import Executor
from hcl_bench.execution.resource_allocation import allocate_resources
from hcl_bench.execution.task import Task
from hcl_bench.files import write_json
from hcl_bench.storage.record import Record
from hcl_bench.storage.results import Result, collect_results
from hcl_bench.storage.serialization import serialize_with_checksum
from hcl_bench.storage.store import Store
from hcl_bench.storage.study_store import get_study_path
from hcl_bench.study.planner import Plan, Planner
from hcl_bench.study.setup import Setup
from hcl_bench.training.hardware import configured_torch

MIN_SECONDS_SAVED_BY_WORKERS = 6  # about twice their start-up time
REPORT_SECONDS = 10  # reserved from max_minutes for the report, up to a fifth of it
POLL_SECONDS = 0.5


class Comparison:
    """Tunes each variant and trains its reported runs.

    Stored runs are reused, and several processes may run the same comparison concurrently.
    `max_minutes` counts from `start_time`, a Unix time.
    """

    def __init__(self, setup: Setup, command: str = "", start_time: float | None = None) -> None:
        self.setup, self.settings = setup, setup.workload.settings
        self.planner = Planner(setup, command)
        store = Store(self.settings.output_dir)
        self.executor = Executor(setup.workload, setup.evaluation_config, store, command)
        initial_tasks = self.planner.make_plan(lambda task: None).tasks
        self.resources = allocate_resources(setup.workload, setup.trace, len(initial_tasks))
        seconds = 60 * (self.settings.max_minutes or math.inf)
        self._deadline = (start_time or time.time()) + seconds - min(REPORT_SECONDS, seconds / 5)
        self._records: dict[tuple[str, bool], Record] = {}  # by run id and is_final
        self._discarded_run_ids: set[str] = set()

    def make_plan(self) -> Plan:
        return self.planner.make_plan(self._find_record)

    @cached_property
    def cost(self) -> Cost:
        """The cost of the work that was left at the first access."""
        plan = self.make_plan()
        with self._configure_torch():
            return estimate_cost(
                self.executor, plan.tasks, plan.expected_tasks, plan.possible_tasks, self.resources
            )

    def carry_out(self) -> list[Result]:
        """Run the study. Return the search results, followed by the final results by seed."""
        plan = self._update_stored_plan()
        if self._get_pending_tasks(plan):
            with self._configure_torch(), closing(self._create_backend()) as backend:
                plan = self._run_tasks(plan, backend)
        if self._get_pending_tasks(plan):
            log_message("Stopped at max_minutes. Repeat the command to resume.")
        # A run that is both a trial and a final run is read with its measurement, which sorts last.
        records = {run_id: self._records[run_id, final] for run_id, final in sorted(self._records)}
        results = collect_results(plan.study, records.get)
        return sorted(results, key=lambda result: result.trial.seed if result.is_final else -1)

    def _run_tasks(self, plan: Plan, backend: Backend) -> Plan:
        has_waited = False
        with create_progress_bar(unit="run", smoothing=0) as progress_bar:
            while (pending := self._get_pending_tasks(plan)) and time.time() < self._deadline:
                progress_bar.total = progress_bar.n + len(pending) + len(plan.expected_tasks)
                for task in pending:
                    if len(backend.running) < backend.size and self._is_available(task, backend):
                        backend.submit_stack(plan.stacks.get(task.trial, (task,)))
                if backend.running:
                    progress_bar.update(self._collect_records(backend))
                    progress_bar.set_postfix_str(backend.format_status())
                else:
                    if not has_waited:
                        log_message(f"Waiting for another process to finish {pending[0]}")
                    has_waited = True
                    time.sleep(POLL_SECONDS)
                if any(map(self._find_record, pending)):
                    plan = self._update_stored_plan()
        return self._update_stored_plan()

    def _collect_records(self, backend: Backend) -> int:
        """Cache and log the records that `backend` has completed, and return their count."""
        completed = backend.collect_results(POLL_SECONDS)
        for task, record in completed:
            self._records[task.run.id, task.is_final] = record
            log_message(f"  {task}: {_format_outcome(record)}")
        return len(completed)

    def _find_record(self, task: Task) -> Record | None:
        key = task.run.id, task.is_final
        if key not in self._records and (record := self.executor.find_complete_record(task)):
            self._records[key] = record
        return self._records.get(key)

    def _get_pending_tasks(self, plan: Plan) -> list[Task]:
        """Return the tasks without a cached record. Another process may have completed some."""
        return [task for task in plan.tasks if (task.run.id, task.is_final) not in self._records]

    def _is_available(self, task: Task, backend: Backend) -> bool:
        run_id, store = task.run.id, self.executor.store
        is_running = any(run_id == t.run.id for stack in backend.running.values() for t in stack)
        return not (is_running or self._find_record(task) or store.is_locked(run_id))

    def _create_backend(self) -> Backend:
        worker_count = self.resources.workers
        if self.resources.uses_streams:
            return CudaStreamBackend(self.executor, worker_count)
        if worker_count > 1 and self.settings.workers == "auto":
            saved_seconds = self.cost.serial_seconds - self.cost.seconds
            worker_count = worker_count if saved_seconds > MIN_SECONDS_SAVED_BY_WORKERS else 1
        # Only a worker process can be stopped within an epoch, so max_minutes always uses one.
        if worker_count == 1 and not self.settings.max_minutes:
            return InProcessBackend(self.executor)
        return ProcessPoolBackend(self.executor, worker_count, self.resources.threads)

    def _configure_torch(self) -> AbstractContextManager[None]:
        settings = replace(self.settings, threads=self.resources.threads)
        return configured_torch(settings, self.setup.workload.hardware)

    def _update_stored_plan(self) -> Plan:
        """Recompute and write the plan under a lock, so that a stale plan cannot overwrite it."""
        path = get_study_path(self.settings.output_dir, self.planner.study_id)
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(".lock")):
            plan = self.make_plan()
            while list(filter(self._find_record, self._get_pending_tasks(plan))):
                plan = self.make_plan()
            write_json(path, serialize_with_checksum(plan.study))
        self._discard_superseded_weights(plan)
        return plan

    def _discard_superseded_weights(self, plan: Plan) -> None:
        """Delete the weights of finished trials that can no longer win their search."""
        finished_ids = {
            task.run.id
            for task in plan.tasks
            if task.is_reportable and (task.run.id, False) in self._records
        }
        for run_id in finished_ids - plan.best_run_ids - self._discarded_run_ids:
            self.executor.store.delete_unevaluated_weights(run_id)
            self._discarded_run_ids.add(run_id)


def _format_outcome(record: Record) -> str:
    score, seconds = record.validation_score, sum(record.provenance.seconds.values())
    outcome = f"validation {score.percent:.2f}%" if score else record.status
    return f"{outcome} ({format_duration(seconds)})"
