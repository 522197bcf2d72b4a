"""Reuse of figures between reports of the same results: drawing dominates a report's time."""

import hashlib
import json
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from hcl_bench.files import compute_digest
from hcl_bench.report.conclusions import Conclusion
from hcl_bench.report.rows import Row
from hcl_bench.report.saved_figure import SavedFigure

MANIFEST_FILENAME = ".figures.json"
INTERIM_KINDS = ("differences", "gain_curve", "gdv", "gdv_coarse")
MAX_REPORTS_SEARCHED = 10


def put_figures(
    rows: Sequence[Row], conclusions: Sequence[Conclusion], directory: Path, interim: bool
) -> list[SavedFigure]:
    """Copy the figures into `directory` from a sibling report if possible, or else draw them."""
    code_digest = _hash_files(sorted(Path(__file__).parents[1].rglob("*.py")))
    key = compute_digest([code_digest, interim, [_get_cache_inputs(row) for row in rows]])
    figures = _copy_cached_figures(key, directory)
    if figures is None:
        from hcl_bench.report.figures import draw_figures  # Matplotlib is slow to load

        figures = draw_figures(rows, conclusions, directory, INTERIM_KINDS if interim else ["*"])
    checksum = _hash_files(_list_paths(directory, figures))
    manifest = {"key": key, "figures": list(map(asdict, figures)), "checksum": checksum}
    (directory / MANIFEST_FILENAME).write_text(json.dumps(manifest))
    return figures


def _copy_cached_figures(key: str, directory: Path) -> list[SavedFigure] | None:
    manifest_paths = sorted(directory.parent.glob(f"*/{MANIFEST_FILENAME}"), reverse=True)
    for manifest_path in manifest_paths[:MAX_REPORTS_SEARCHED]:
        with suppress(OSError, ValueError):  # that report was edited, or is being written
            manifest = json.loads(manifest_path.read_bytes())
            if manifest["key"] != key:
                continue
            figures = [SavedFigure(**fields) for fields in manifest["figures"]]
            paths = _list_paths(manifest_path.parent, figures)
            if manifest["checksum"] == _hash_files(paths):
                for path in paths:
                    shutil.copyfile(path, directory / path.name)
                return figures
    return None


def _get_cache_inputs(row: Row) -> list[object]:
    cells = [
        [cell.label, [str(s.choice) for s in cell.searches], cell.class_names] for cell in row.cells
    ]
    runs = [[repr(r.trial), repr(r.record.provenance), repr(r.measurement)] for r in row.results]
    return [
        row.title,
        row.other_settings,
        [cell.tuning for cell in row.cells],
        repr(row.conditions),
        repr(row.test_results),
        cells,
        runs,
    ]


def _list_paths(directory: Path, figures: Sequence[SavedFigure]) -> list[Path]:
    png_paths = [directory / Path(figure.filename).name for figure in figures]
    return [*png_paths, *(path.with_suffix(".pdf") for path in png_paths)]


def _hash_files(paths: Iterable[Path]) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()
