"""Reference files in a run's directory, each for an `output_dir` that fine-tunes from the run.

They are stored with the run because `hcl-bench clean` cannot find the studies of another store.
"""

from contextlib import suppress
from pathlib import Path

from hcl_bench.files import compute_digest

REFERENCE_FILENAME = "fine-tuned-{}.txt"


def write_reference(run_directory: Path, output_dir: Path) -> None:
    """Record that a study in `output_dir` reads its initial weights from `run_directory`."""
    content = bytes(output_dir := output_dir.resolve())
    path = run_directory / REFERENCE_FILENAME.format(compute_digest(str(output_dir), 8))
    with suppress(OSError):  # a run in a read-only directory is still a valid source
        path.write_bytes(content)


def list_references(run_directory: Path) -> list[Path]:
    return sorted(run_directory.glob(REFERENCE_FILENAME.format("*")))
