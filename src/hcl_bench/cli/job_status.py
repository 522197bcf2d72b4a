"""Job status files. A job is one comparison, and may run in another process or on another host."""

import json
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from hcl_bench.console import log_message
from hcl_bench.errors import summarize_error


@dataclass
class Job:
    """What the process that writes the report needs to know about a job."""

    overrides: str
    error: str | None = "it was stopped before it finished"
    traceback: str | None = None
    output_dir: str = ""
    study_id: str = ""
    cost: dict[str, Any] | None = None  # the fields of a Cost
    cost_line: str = ""
    budget: str = ""
    dry_run: bool = False
    whole_table1: bool = False

    def record_error(self, error: Exception) -> Self:
        self.error = summarize_error(error)
        self.traceback = "".join(traceback.format_exception(error))
        log_message(f"Job {self.overrides} failed: {self.error}")
        return self


def read_jobs(sweep_directory: Path) -> list[Job]:
    paths = sorted(sweep_directory.glob("jobs/*.json"))
    return [Job(**json.loads(path.read_bytes())) for path in paths]
