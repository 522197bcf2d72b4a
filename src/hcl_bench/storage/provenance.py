"""Collection of a run's provenance: commit, library versions, hardware and durations."""

import platform
import subprocess
import time
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch

from hcl_bench import __version__
from hcl_bench.storage.record import Provenance
from hcl_bench.training.hardware import Hardware

LIBRARIES = ("torch", "torchvision", "numpy", "scikit-learn", "gensim", "hydra-core")


class Stopwatch:
    """Accumulates a run's elapsed seconds per activity."""

    def __init__(self) -> None:
        self.seconds = {"training": 0.0, "checkpoints": 0.0, "measuring": 0.0}
        self.restart()

    def restart(self) -> None:
        self._lap_start = time.perf_counter()

    def record_interval(self, activity: str) -> None:
        self.seconds[activity] += time.perf_counter() - self._lap_start
        self.restart()


def collect_provenance(hardware: Hardware, command: str, stopwatch: Stopwatch) -> Provenance:
    return Provenance(
        command=command,
        commit=_get_git_commit(),
        versions=_get_library_versions(),
        device=hardware.name,
        threads=torch.get_num_threads(),
        finished=datetime.now(UTC).isoformat(timespec="seconds"),
        seconds=dict(stopwatch.seconds),
    )


@cache
def _get_library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "hcl_bench": __version__}
    for library in LIBRARIES:
        try:
            versions[library] = version(library)
        except PackageNotFoundError:
            continue
    return versions


@cache
def _get_git_commit() -> str | None:
    """Return the commit of this package's checkout, or None for an installed wheel."""
    checkout = Path(__file__).parents[3]
    if not (checkout / ".git").exists():
        return None
    command = ["git", "-C", str(checkout), "describe", "--always", "--dirty", "--abbrev=12"]
    try:
        return subprocess.run(command, capture_output=True, text=True).stdout.strip() or None
    except FileNotFoundError:
        return None
