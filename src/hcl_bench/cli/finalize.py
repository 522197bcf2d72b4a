"""Finalizing an invocation: one report over all of its jobs, and the exit code."""

import shutil
from pathlib import Path

from filelock import FileLock

from hcl_bench.cli.job_status import Job, read_jobs
from hcl_bench.cli.jobs import LONG_STUDY_SECONDS
from hcl_bench.console import log_message
from hcl_bench.execution.cost import Cost
from hcl_bench.report.building import Failure, Report
from hcl_bench.storage.study_store import read_results


def finalize_jobs(jobs: list[Job], directory: Path, command: str) -> int:
    if any(job.dry_run for job in jobs):
        if len(jobs) > 1:
            costs = {job.study_id: Cost(**job.cost) for job in jobs if job.cost}
            total = sum(costs.values(), Cost())
            is_expensive = total.seconds > LONG_STUDY_SECONDS and jobs[0].budget in (
                "paper",
                "standard",
            )
            log_message(
                f"\nAll {len(jobs)} jobs: {total}{'. For less, use budget=quick' * is_expensive}"
            )
        shutil.rmtree(directory / "jobs", ignore_errors=True)
        (directory / "multirun.yaml").unlink(missing_ok=True)
        if directory.exists() and not any(directory.iterdir()):
            directory.rmdir()
        return int(any(job.error for job in jobs))
    report = _build_report(jobs, command)
    report.write(directory)
    log_message(report.format_summary(directory))
    return int(bool(report.problems))


def update_interim_report(directory: Path, command: str) -> None:
    """Write the tables and GDV figures of the finished jobs, during a long sweep."""
    with FileLock(directory / "jobs" / ".report.lock"):
        finished_jobs = [job for job in read_jobs(directory) if not job.error or job.traceback]
        _build_report(finished_jobs, command).write(directory, interim=True)


def _build_report(jobs: list[Job], command: str) -> Report:
    studies = dict.fromkeys((Path(job.output_dir), job.study_id) for job in jobs if job.study_id)
    return Report(
        [result for study in studies for result in read_results(*study)],
        commands=[command],
        failures=[
            Failure(f"Job {job.overrides}", job.error, job.traceback) for job in jobs if job.error
        ],
        whole_table1=any(job.whole_table1 for job in jobs),
    )
