"""Assembly of a report directory from study results."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from jinja2 import Template

from hcl_bench.report import footnotes, frames
from hcl_bench.report.conclusions import (
    build_conclusions,
    describe_control_matches,
    format_headline,
)
from hcl_bench.report.figure_cache import put_figures
from hcl_bench.report.formats import as_markdown, as_text, escape_markdown, write_csv
from hcl_bench.report.gain_curves import build_gain_curve_frame
from hcl_bench.report.latex import as_latex
from hcl_bench.report.names import METRIC_NAMES, format_tunings
from hcl_bench.report.rows import get_unsplit_rows, group_rows
from hcl_bench.report.saved_figure import SavedFigure
from hcl_bench.report.tables import (
    MIN_RANKED_VARIANTS,
    Table,
    build_compact_table,
    build_comparison_table,
    build_hierarchy_table,
    build_ranking_table,
    drop_columns,
)
from hcl_bench.storage.results import Result


@dataclass(frozen=True)
class Failure:
    """A failed job or run. Any failure makes the exit code 1."""

    subject: str
    message: str
    traceback: str | None = None

    def __str__(self) -> str:
        return f"{self.subject}: {self.message}"


class Report:
    """Tables, figures and an HTML page for the results of a study, a sweep or a whole store."""

    def __init__(
        self,
        results: Sequence[Result],
        commands: Sequence[str] = (),
        failures: Sequence[Failure] = (),
        whole_table1: bool = False,
        reference: str | None = None,
        margin: float | None = None,
    ) -> None:
        self.rows = group_rows(results, reference, margin)
        self.conclusions = build_conclusions(self.rows)
        self.headline = format_headline(self.conclusions)
        self.controls = [
            sentence
            for row in get_unsplit_rows(self.rows)
            for sentence in describe_control_matches(row, self.conclusions)
        ]
        self.metric = " or ".join(
            sorted({METRIC_NAMES[row.conditions.metric] for row in self.rows})
        )
        self.commands = commands or sorted({result.study.command for result in results})
        self.problems = [*failures, *self._collect_failures()]
        self.notes = [note for row in self.rows for note in footnotes.format_notes(row)]
        self.frames = {"table": frames.build_comparison_frame(self.rows, whole_table1)}
        self.tables = {"table": build_comparison_table(self.frames["table"], self.rows)}
        if any("†" in entry.get("Verdict", "") for entry in self.tables["table"]):
            self.notes.append("† is not significant after Holm's correction over the whole table.")
        if ranking := build_ranking_table(self.frames["table"], self.rows):
            self.tables["ranking"] = ranking
        if len(hierarchy := frames.build_hierarchy_frame(self.rows)):
            self.frames["table2"] = hierarchy
            self.tables["table2"] = build_hierarchy_table(hierarchy, self.rows)

    def write(self, directory: Path, interim: bool = False) -> None:
        """Write all report files. With `interim`, draw only the overview and GDV figures."""
        directory.mkdir(parents=True, exist_ok=True)
        optional_frames = {
            "choices": frames.build_choices_frame(self.rows),
            "gain_curve": build_gain_curve_frame(self.conclusions),
            "gdv_coarse": frames.build_coarse_gdv_frame(self.rows),
            "layer_differences": frames.build_layer_differences_frame(self.rows),
            "confusion": frames.build_confusion_frame(self.rows),
            "heads": frames.build_heads_frame(self.rows),
            "early_exit": frames.build_early_exit_frame(self.rows),
        }
        required_frames = {
            "runs": frames.build_runs_frame(self.rows),
            "gdv": frames.build_layers_frame(self.rows),
        }
        for name, frame in (self.frames | required_frames | optional_frames).items():
            if name not in optional_frames or len(frame):
                write_csv(frame, directory / f"{name}.csv")
        bullets = "".join(
            f"\n- {escape_markdown(str(n))}" for n in (*self.problems, *self.controls, *self.notes)
        )
        for name, table in self.tables.items():
            (directory / f"{name}.md").write_text(f"{as_markdown(table)}\n{bullets}\n", "utf-8")
        compact_table = build_compact_table(self.frames["table"], self.rows)
        for name, table in (self.tables | {"table": compact_table}).items():
            (directory / f"{name}.tex").write_text(f"{as_latex(table)}\n", "utf-8")
        figures = put_figures(self.rows, self.conclusions, directory, interim)
        (directory / "report.html").write_text(self._render_page(directory, figures), "utf-8")

    @property
    def displayed_tables(self) -> dict[str, Table]:
        """The tables for the page and terminal, without the main one if all rows are ranked."""
        is_all_ranked = all(len(row.cells) >= MIN_RANKED_VARIANTS for row in self.rows)
        redundant_columns = ["Epochs", "Budget", "Device"]  # shown in the plan or above the tables
        redundant_columns += ["Data", "Model", "Protocol"] * (is_all_ranked and len(self.rows) == 1)
        return {
            name: drop_columns(table, redundant_columns)
            for name, table in self.tables.items()
            if table and not (name == "table" and is_all_ranked)
        }

    def format_summary(self, directory: Path) -> str:
        """Return the summary for the terminal, ending with the path of report.html."""
        hidden_columns = ["Paper, train"]
        tables = [
            as_text(drop_columns(table, hidden_columns)) for table in self.displayed_tables.values()
        ]
        parts = [
            f"\nTest {self.metric or 'accuracy'} in percent, mean ± standard deviation over seeds:",
            *tables,
            "\n".join([*self._format_verdicts(), *self.controls]),
            "\n".join(f"Note: {note}" for note in self.notes),
            "\n".join(f"Error: {problem}" for problem in self.problems),
            f"Report: {directory / 'report.html'}",
        ]
        return "\n\n".join(filter(None, parts))

    def _format_verdicts(self) -> list[str]:
        if len(self.conclusions) == 1:
            (conclusion,) = self.conclusions
            return [
                f"{self.headline} {conclusion.evidence}",
                conclusion.advice,
                *filter(None, [conclusion.command]),
            ]
        unstable = [c for c in self.conclusions if c.test_result.verdict == "unstable"]
        details = [f"{c.row.title}: {c.evidence} {c.advice}" for c in unstable]
        return [self.headline, *dict.fromkeys(details)] if self.conclusions else []

    def _collect_failures(self) -> list[Failure]:
        failures = []
        for row in get_unsplit_rows(self.rows):
            for result in row.results:
                if error := result.record.error:
                    trial = result.trial
                    run = f"{trial.stage} {result.variant} {trial.point} seed={trial.seed}"
                    failures.append(Failure(f"{row.title}, {run}", error.splitlines()[-1], error))
            for cell in row.cells:
                if cell.status == "no usable run":
                    statuses = {result.record.status for result in cell.results}
                    advice = ": try a lower lr or λ" if "diverged" in statuses else ""
                    failures.append(Failure(row.title, f"{cell.name} has no usable run{advice}"))
        return failures

    def _render_page(self, directory: Path, figures: list[SavedFigure]) -> str:
        source = files(__package__).joinpath("report.html.jinja").read_text("utf-8")
        return Template(source, autoescape=True, trim_blocks=True).render(
            report=self,
            format_tunings=format_tunings,
            overviews=[figure for figure in figures if not figure.dataset],
            figures=[figure for figure in figures if figure.dataset],
            read_base64=lambda name: base64.b64encode((directory / name).read_bytes()).decode(),
        )
