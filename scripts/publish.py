"""Regenerate docs/results/ and the tables in the docs from the archived studies.

    python scripts/publish.py [OUTPUT_DIR]

The finished studies in OUTPUT_DIR are archived first, and supersede earlier ones of the same row.
The output is deterministic, so a file changes only if its inputs do.
"""

import re
import shutil
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import pandas as pd
from published_commands import format_commands
from published_store import ARCHIVE_DIRECTORY, Archive, is_format1, is_subset

from hcl_bench.report import frames
from hcl_bench.report.conclusions import build_conclusions
from hcl_bench.report.figures import draw_figures
from hcl_bench.report.formats import as_markdown, write_csv
from hcl_bench.report.paper_results import TABLE1, TABLE2_ROW
from hcl_bench.report.rows import Row, group_rows
from hcl_bench.report.tables import (
    Table,
    build_comparison_table,
    build_hierarchy_table,
    build_ranking_table,
    drop_columns,
)
from hcl_bench.storage.results import Result

ROOT, RESULTS_DIRECTORY = Path(__file__).parents[1], ARCHIVE_DIRECTORY.parent
PAGES = (ROOT / "README.md", ROOT / "docs/results.md")
TABLE1_VARIANTS = {"baseline", "hcl"}
BRIEF_COLUMNS = ("Tuning", "Baseline", "With heads", "Difference [95% CI]", "Verdict", "Paper")
PER_SEED_HIDDEN_COLUMNS = ["Data", "Protocol", "Tuning", "Paper", "lr", "label_smoothing"]
MARKED_TABLE = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.S)

RowsByTable = dict[str, list[Row]]


def group_rows_by_table(results: list[Result]) -> RowsByTable:
    in_table1 = [r for r in results if r.study.conditions.paper_row in TABLE1]
    per_seed = [r for r in in_table1 if r.study.conditions.search_scope == "per_seed"]
    shared = [r for r in in_table1 if r.study.conditions.search_scope == "shared"]
    # Shared searches with more variants are in the tables of rivals and hierarchies.
    table1 = [
        r for r in shared if len(r.study.variants) <= 2 and not is_format1(r.study)
    ] + per_seed
    branched = [row for row in group_rows(in_table1) if any(c.branch_level for c in row.cells)]
    results_by_table = {
        "table1": [r for r in table1 if r.variant in TABLE1_VARIANTS and not is_subset(r.study)],
        "per_seed": per_seed,
        "rivals": [r for r in shared if any(v.is_control for v in r.study.variants)],
        "table2": [r for r in results if r.study.conditions.paper_row == TABLE2_ROW],
        "image_hierarchy": [result for row in branched for result in row.results],
    }
    tables = {name: group_rows(selected) for name, selected in results_by_table.items() if selected}
    if per_seed:  # one gain curve, although the full training set has fewer epochs
        rows = sorted(tables["per_seed"], key=lambda row: row.conditions.dataset.train_size)
        tables["per_seed"] = [_unlabel_settings(row, "epochs") for row in rows]
    return tables


def _unlabel_settings(row: Row, *keys: str) -> Row:
    """Move `keys` from the label of `row` to its other settings."""
    qualifiers = dict(row.qualifiers)
    moved = {key: qualifiers.pop(key) for key in keys if key in qualifiers}
    return replace(row, qualifiers=qualifiers, other_settings=row.other_settings | moved)


def write_csv_files(results: list[Result], tables: RowsByTable, directory: Path) -> None:
    all_rows = group_rows(results)
    write_csv(frames.build_runs_frame(all_rows), directory / "runs.csv")
    write_csv(frames.build_layers_frame(all_rows), directory / "gdv.csv")
    for name, rows in tables.items():
        if name in ("table2", "image_hierarchy"):
            frame = frames.build_hierarchy_frame(rows)
        else:
            # Published runs shared their machines, so their training times are not comparable.
            frame = frames.build_comparison_frame(rows, False).assign(train_seconds=None)
        write_csv(frame, directory / f"{name}.csv")


def write_figures(tables: RowsByTable, directory: Path) -> None:
    for name, prefix, kinds in (
        ("table1", "", ["differences"]),
        ("table1", "", ["gdv", "gdv_difference", "probes"]),
        ("per_seed", "", ["gain_curve"]),
        ("rivals", "rivals_", ["differences"]),
        ("table2", "", ["gdv", "gdv_coarse", "loss_*", "box_*"]),
        ("image_hierarchy", "", ["gdv_coarse"]),
    ):
        rows = tables.get(name, [])
        if kinds == ["differences"]:  # its labels name the tuning
            rows = [_unlabel_settings(row, "search_scope") for row in rows]
        with tempfile.TemporaryDirectory() as temporary:
            for figure in draw_figures(rows, build_conclusions(rows), Path(temporary), kinds):
                shutil.copy(
                    Path(temporary, figure.filename), directory / (prefix + figure.filename)
                )


def build_docs_table(name: str, tables: RowsByTable) -> Table:
    """Return the table for the marker `name`, from its published CSV file."""
    stem = name.removesuffix("_brief")
    frame = pd.read_csv(RESULTS_DIRECTORY / f"{stem}.csv", dtype={"setting": str})
    # The columns for epochs and tuning show these.
    rows = [_unlabel_settings(row, "budget", "search_scope") for row in tables.get(stem, [])]
    if "target" in frame:
        return drop_columns(
            build_hierarchy_table(frame, rows), ["Protocol", "Tuning", "Paper, train"]
        )
    if name == "rivals":
        return drop_columns(
            build_ranking_table(frame, rows), ["Data", "Model", "Protocol", "Tuning"]
        )
    hidden_columns = ["Other settings", "Budget", "weight_decay", "lam_profile"]  # see the CSV file
    hidden_columns += PER_SEED_HIDDEN_COLUMNS if name == "per_seed" else ["Variant"]
    frame["device"] = frame["device"].str.endswith("CPU").map({True: "CPU", False: "GPU"})
    table = drop_columns(build_comparison_table(frame, rows), hidden_columns)
    if name.endswith("_brief"):
        return [_abbreviate_line(line) for line in table if line["Protocol"] == "tuned"]
    return table


def _abbreviate_line(line: dict[str, str]) -> dict[str, str]:
    """Return the README's version of a line of table1."""
    label = f"{line['Data']}, {line['Model']}"
    return {"Data and model": label} | {name: line[name] for name in BRIEF_COLUMNS}


def render_page(page: Path, tables: RowsByTable) -> str:
    """Return the text of `page` with each marked table regenerated."""
    return MARKED_TABLE.sub(
        lambda match: f"{match[1]}{as_markdown(build_docs_table(match[2], tables))}\n{match[3]}",
        page.read_text("utf-8"),
    )


def main() -> None:
    archive = Archive()
    if len(sys.argv) > 1:
        archive.add_studies(Path(sys.argv[1]))
    results = archive.read_results()
    tables = group_rows_by_table(results)
    write_csv_files(results, tables, RESULTS_DIRECTORY)
    (RESULTS_DIRECTORY / "commands.sh").write_text(format_commands(results), "utf-8")
    write_figures(tables, RESULTS_DIRECTORY)
    for page in PAGES:
        page.write_text(render_page(page, tables), "utf-8")


if __name__ == "__main__":
    main()
