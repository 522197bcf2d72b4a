"""`python -m hcl_bench.train`: compare variants, and write a report."""

import os
import shlex
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from hcl_bench.cli.arguments import (
    check_config_dir,
    disable_help_check,
    format_help,
    move_flags_first,
    translate_hydra_error,
)
from hcl_bench.cli.config import CONFIG_MODULE, quote_paths
from hcl_bench.cli.job_status import Job, read_jobs
from hcl_bench.cli.jobs import SweepCallback, run_job, run_sweep_job
from hcl_bench.console import log_message
from hcl_bench.entry_point import run_command
from hcl_bench.files import make_report_path


def main(arguments: list[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    if {"--help", "-h"} & set(arguments):
        log_message(format_help())
        return 0
    return run_command(
        partial(_run_jobs, arguments),
        interrupt_message="Stopped. Repeat the command to resume from the last checkpoint.",
    )


def _run_jobs(arguments: list[str]) -> int:
    command = shlex.join(["python", "-m", "hcl_bench.train", *arguments])
    check_config_dir(arguments)
    single_job_configs: list[DictConfig] = []

    @hydra.main(config_path=f"pkg://{CONFIG_MODULE}", config_name="config", version_base="1.3")
    def run_hydra_job(config: DictConfig) -> float | None:
        runtime = HydraConfig.get()
        if runtime.mode == RunMode.RUN:  # a single job runs below, outside Hydra's error handler
            with suppress(OmegaConfBaseException):  # to_settings reports these
                OmegaConf.resolve(config)  # ${hydra:...} has a value only in here
            single_job_configs.append(config)
            return None
        job = Job(" ".join(runtime.overrides.task))
        directory = Path(runtime.sweep.dir).absolute()
        score = run_sweep_job(job, config, command, directory, runtime.job.num)
        if job.whole_table1 and not job.dry_run:
            from hcl_bench.cli.finalize import update_interim_report

            update_interim_report(directory, command)
        return score

    sys.argv[1:] = move_flags_first(quote_paths(arguments))
    os.environ["HYDRA_FULL_ERROR"] = "1"  # so that Hydra raises, and main formats the error
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    launcher_failures = []
    try:
        with SweepCallback.exit_stack, disable_help_check():
            run_hydra_job()
    except Exception as error:
        # Before any job has started, the cause is in the flags, the config or the launcher.
        if not (SweepCallback.directory and read_jobs(SweepCallback.directory)):
            raise translate_hydra_error(error) from error
        launcher_failures.append(Job("launcher").record_error(error))  # such as a killed worker

    if single_job_configs:
        run_job(job := Job(""), single_job_configs[0], command)
        jobs, directory = [job], make_report_path(Path(job.output_dir))
    elif SweepCallback.directory:
        jobs, directory = (
            read_jobs(SweepCallback.directory) + launcher_failures,
            SweepCallback.directory,
        )
    else:  # --cfg, --info and similar flags
        return 0
    from hcl_bench.cli.finalize import finalize_jobs

    return finalize_jobs(jobs, directory, command)


if __name__ == "__main__":
    sys.exit(main())
