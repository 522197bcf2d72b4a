"""Supervising submitit jobs.

Hydra's launcher does not print job ids, does not cancel jobs on Ctrl-C, and stops waiting for the
remaining jobs when one dies.
"""

import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from hcl_bench.cli.job_status import read_jobs
from hcl_bench.console import log_message

POLL_SECONDS = 1


@contextmanager
def supervise_submissions(sweep_directory: Path) -> Iterator[None]:
    """Substitute an executor that waits: the launcher has no hook after it submits the jobs."""
    import submitit

    base_class = submitit.AutoExecutor

    class SupervisedExecutor(submitit.AutoExecutor):
        def map_array(self, *arguments: Any) -> Any:  # type: ignore[override]
            # SIGINT cancels a local job. A shell's `&` ignores it, and jobs would inherit that.
            previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
            try:
                jobs = super().map_array(*arguments)
            finally:
                signal.signal(signal.SIGINT, previous_handler)
            _wait_for_jobs(jobs, sweep_directory)
            return jobs

    submitit.AutoExecutor = SupervisedExecutor  # type: ignore[misc]
    try:
        yield
    finally:
        submitit.AutoExecutor = base_class  # type: ignore[misc]


def _wait_for_jobs(jobs: Sequence[Any], sweep_directory: Path) -> None:
    logged_overrides: set[str] = set()
    try:
        for job in jobs:
            log_message(f"Submitted job {job.job_id}, whose log is {job.paths.stdout}")
        while True:
            are_done = all(job.done() for job in jobs)
            # A job's cost is only known on the machine that runs it.
            for status in read_jobs(sweep_directory):
                if status.cost and status.overrides not in logged_overrides:
                    logged_overrides.add(status.overrides)
                    log_message(f"Job {status.overrides} started: {status.cost_line}")
            if are_done:
                return
            time.sleep(POLL_SECONDS)
    except KeyboardInterrupt:
        for job in jobs:
            with suppress(Exception):  # it may have finished in the meantime
                job.cancel()
        log_message(f"Cancelled jobs {', '.join(job.job_id for job in jobs)}")
        raise
