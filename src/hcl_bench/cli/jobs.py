"""Running one job, alone or as part of a Hydra sweep."""

import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from itertools import count
from pathlib import Path
from statistics import fmean
from typing import Any, ClassVar

from filelock import FileLock, Timeout
from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from hcl_bench.cli.config import to_settings
from hcl_bench.cli.job_status import Job
from hcl_bench.cli.submitit_jobs import supervise_submissions
from hcl_bench.console import log_message
from hcl_bench.files import write_json

LONG_STUDY_SECONDS = 4 * 3600


class SweepCallback(Callback):
    """Passes the sweep's directory, which Hydra knows only after composition, to `main`."""

    directory: ClassVar[Path | None] = None
    exit_stack: ClassVar[ExitStack] = ExitStack()  # `main` closes it after the sweep

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        SweepCallback.directory = directory = Path(config.hydra.sweep.dir).absolute()
        if "submitit" in config.hydra.launcher._target_:
            SweepCallback.exit_stack.enter_context(supervise_submissions(directory))


def run_job(
    job: Job, config: DictConfig, command: str, slot: int = 0, status_path: Path | None = None
) -> float:
    """Run a study and update `job`. Return the last variant's mean validation score, or 0."""
    settings = to_settings(config)
    # Imported after the settings are validated, because torch takes seconds to load.
    import psutil

    from hcl_bench.cli.suggestions import suggest_cheaper_commands
    from hcl_bench.study.comparison import Comparison
    from hcl_bench.study.runner import run_study
    from hcl_bench.training.hardware import keep_freed_memory

    def report_plan(comparison: Comparison) -> None:
        job.study_id = comparison.planner.study_id
        job.cost, job.cost_line = asdict(comparison.cost), str(comparison.cost)
        if status_path:
            write_json(status_path, asdict(job))
        elif comparison.cost.seconds > LONG_STUDY_SECONDS and not settings.max_minutes:
            commands = suggest_cheaper_commands(config, comparison, command)
            heading = "For a verdict sooner, stop this and run one of these:"
            if commands:
                log_message("\n".join([heading, *commands]))

    job.budget, job.dry_run = settings.budget, settings.dry_run
    job.output_dir, job.whole_table1 = str(settings.output_dir), settings.whole_table1
    keep_freed_memory()
    start_time = psutil.Process().create_time()  # so that max_minutes covers a whole sweep
    results = run_study(
        settings, command=command, slot=slot, start_time=start_time, on_plan=report_plan
    )
    job.error = None
    results = [result for result in results if result.variant == settings.variants[-1]]
    selected = [result for result in results if result.is_final] or [
        result for result in results if result.is_selected
    ]
    scores = [result.record.validation_score for result in selected]
    return fmean(score.percent if score else 0.0 for score in scores) if scores else 0.0


def run_sweep_job(job: Job, config: DictConfig, command: str, directory: Path, index: int) -> float:
    """Run a job without raising: Hydra would show only the first error, and stop a sweeper."""
    status_path = directory / "jobs" / f"{index:05}.json"
    write_json(status_path, asdict(job))
    score = 0.0
    try:
        with _acquire_slot(directory) as slot:
            score = run_job(job, config, command, slot, status_path)
    except Exception as error:
        job.record_error(error)
    write_json(status_path, asdict(job))
    return score


@contextmanager
def _acquire_slot(directory: Path) -> Iterator[int]:
    """Lock and yield the lowest index that no running job of this sweep holds on this host."""
    for slot in count():
        lock = FileLock(directory / "jobs" / f".{socket.gethostname()}-{slot}.lock")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            continue
        try:
            yield slot
        finally:
            lock.release()
        return
