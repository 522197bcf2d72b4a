"""The figures of a report. Each shows one quantity for one data set, with a panel per row."""

import math
import re
import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from itertools import batched, count
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.layout_engine import TightLayoutEngine

from hcl_bench.console import create_progress_bar
from hcl_bench.report import panels
from hcl_bench.report.ablation_plot import iterate_ablation_panels
from hcl_bench.report.conclusions import Conclusion
from hcl_bench.report.differences import plot_differences, select_plottable
from hcl_bench.report.gain_curves import find_gain_curves
from hcl_bench.report.gain_plot import list_gain_panels
from hcl_bench.report.names import get_dataset_name
from hcl_bench.report.rows import Row
from hcl_bench.report.saved_figure import SavedFigure
from hcl_bench.report.style import use_figure_style

OVERVIEW_FILENAME = "differences.png"
PANEL_INCHES = (4.2, 3.4)
MAX_PANELS = 6

Panel = Callable[[Axes], None]


@dataclass(frozen=True)
class FigureKind:
    """A type of figure, with the predicate that selects the rows that get a panel."""

    name: str
    caption: str
    draw: Callable[..., None]
    applies_to: Callable[[Row], object]


def _has_results(row: Row) -> bool:
    return any(cell.reported for cell in row.cells)


def _has_heads(row: Row) -> bool:
    return any(cell.reported and cell.reported[0].run.heads for cell in row.cells)


def _has_branches(row: Row) -> bool:
    return any(cell.reported and cell.branch_level for cell in row.cells)


def _has_closing(row: Row) -> bool:
    return any(cell.reported and cell.reported[0].record.closing_history for cell in row.cells)


def _has_exits(row: Row) -> bool:
    return any(cell.reported and cell.reported[0].measured.early_exit for cell in row.cells)


def _has_probes(row: Row) -> bool:
    return _has_results(row) and row.conditions.probe_samples > 0


def _has_pairs(row: Row) -> bool:
    return bool(row.cells[0].reported) and any(cell.reported for cell in row.cells[1:])


plot_coarse_loss = partial(panels.plot_loss_curve, coarse=True)
plot_boxes = panels.plot_accuracy_boxes
GDV_KIND = FigureKind("gdv", "Class separability by layer", panels.plot_gdv, _has_results)
FIGURE_KINDS = (
    GDV_KIND,
    FigureKind(
        "gdv_difference",
        "GDV against the reference, with 95% intervals over seeds",
        partial(panels.plot_layer_differences, quantity="gdv"),
        _has_pairs,
    ),
    FigureKind("probes", "Linear probes on the frozen layers", panels.plot_probes, _has_probes),
    FigureKind(
        "probes_difference",
        "Probes against the reference, with 95% intervals over seeds",
        partial(panels.plot_layer_differences, quantity="probe_acc"),
        lambda row: _has_pairs(row) and _has_probes(row),
    ),
    FigureKind("heads", "Accuracy of each head", panels.plot_heads, _has_heads),
    FigureKind("curves", "Learning curves", panels.plot_validation_curve, _has_results),
    FigureKind(
        "loss_final", "Training loss of the final output", panels.plot_loss_curve, _has_results
    ),
    FigureKind("loss_hidden", "Training loss of the branch", plot_coarse_loss, _has_branches),
    FigureKind(
        "loss_closing",
        "Training loss of the branch in the closing phase",
        partial(plot_coarse_loss, closing=True),
        _has_closing,
    ),
    FigureKind("box_final", "Final accuracy", partial(plot_boxes, coarse=False), _has_branches),
    FigureKind("box_hidden", "Hidden accuracy", partial(plot_boxes, coarse=True), _has_branches),
    FigureKind("early_exit", "Early exit by confidence", panels.plot_early_exit, _has_exits),
)


def draw_figures(
    rows: Sequence[Row], conclusions: Sequence[Conclusion], directory: Path, patterns: Sequence[str]
) -> list[SavedFigure]:
    """Save in `directory` the figures whose kind matches one of the glob `patterns`."""

    def is_requested(kind: str) -> bool:
        return any(fnmatchcase(kind, pattern) for pattern in patterns)

    saved: list[SavedFigure] = []
    with use_figure_style():
        if (line_count := len(select_plottable(conclusions))) and is_requested("differences"):
            figure = _create_figure(10, 1.1 + 0.34 * line_count)
            plot_differences(figure.add_subplot(), conclusions)
            _save_figure(figure, directory / OVERVIEW_FILENAME)
            saved.append(
                SavedFigure(OVERVIEW_FILENAME, "", "The differences with their intervals", 1)
            )
        pages = [
            (name, dataset, caption, page_panels)
            for name, dataset, caption, titled_panels in _list_figures(rows, conclusions)
            if is_requested(name)
            for page_panels in batched(titled_panels, MAX_PANELS)
        ]
        for name, dataset, caption, page_panels in create_progress_bar(pages, unit="figure"):
            filename = _make_unique_filename(f"{name}_{dataset}" if dataset else name, saved)
            column_count = _save_panels(page_panels, directory / filename)
            saved.append(SavedFigure(filename, get_dataset_name(dataset), caption, column_count))
    return saved


def _list_figures(
    rows: Sequence[Row], conclusions: Sequence[Conclusion]
) -> list[tuple[str, str, str, list[tuple[str, Panel]]]]:
    """Return the kind, data set, caption and panels of each figure but the differences plot."""
    gain_panels = list_gain_panels(find_gain_curves(select_plottable(conclusions)))
    return [("gain_curve", "", "The differences against the swept setting", gain_panels)] + [
        (name, dataset, caption, titled_panels)
        for dataset in dict.fromkeys(row.dataset for row in rows)
        for name, caption, titled_panels in _iterate_figures(
            [row for row in rows if row.dataset == dataset]
        )
    ]


def _iterate_figures(rows: list[Row]) -> Iterator[tuple[str, str, list[tuple[str, Panel]]]]:
    for row in rows:
        for ablation_panels in iterate_ablation_panels(row):
            yield "ablation", "Gain by layer, beside class separability", ablation_panels
    for kind in FIGURE_KINDS:
        titled_panels = [
            (row.title, partial(kind.draw, row=row)) for row in rows if kind.applies_to(row)
        ]
        yield kind.name, kind.caption, list(titled_panels)
        if kind is GDV_KIND:
            coarse = [
                (row.title, partial(panels.plot_gdv, row=row, level=level))
                for row in filter(_has_branches, rows)
                for level in _get_coarse_levels(row)
            ]
            yield "gdv_coarse", "Separability of the coarse labels by layer", list(coarse)
    search_panels = [
        (row.title, partial(panels.plot_search_axis, row=row, name=name))
        for row in rows
        for name in dict.fromkeys(
            name
            for cell in row.cells
            for name, values in cell.searched_values.items()
            if len(values) > 1
        )
    ]
    matrices = [
        (f"{row.title}: {cell.name}", partial(panels.plot_confusion_matrix, cell=cell))
        for row in rows
        for cell in row.cells
        if cell.class_names
    ]
    yield "confusion", "Confusion matrices", list(matrices)
    yield "search", "The search, along each axis", list(search_panels)


def _get_coarse_levels(row: Row) -> list[str]:
    result = next(result for cell in row.cells for result in cell.reported)
    return list(result.measured.layers[0].coarse_gdv)


def _make_unique_filename(name: str, saved: Sequence[SavedFigure]) -> str:
    used_filenames = {figure.filename for figure in saved}
    stem = re.sub(r"[^\w-]+", "_", name)
    names = (f"{stem}{f'_{page}' if page > 1 else ''}.png" for page in count(1))
    return next(name for name in names if name not in used_filenames)


def _save_panels(titled_panels: Sequence[tuple[str, Panel]], path: Path) -> int:
    """Save `titled_panels` as one figure, and return its column count."""
    column_count = 2 if len(titled_panels) == 4 else min(3, len(titled_panels))
    line_count = math.ceil(len(titled_panels) / column_count)
    width, height = PANEL_INCHES
    figure = _create_figure(width * column_count + 0.6, height * line_count)
    grid = figure.add_gridspec(line_count, column_count)
    for index, (title, draw) in enumerate(titled_panels):
        axes = figure.add_subplot(grid[index])
        draw(axes)
        axes.set_title(textwrap.fill(title, 48))
        if not axes.get_legend() and (entry_count := len(axes.get_legend_handles_labels()[0])):
            size = "x-small" if entry_count > 4 else None
            axes.legend(fontsize=size, frameon=True, framealpha=0.9, edgecolor="none")
    _save_figure(figure, path)
    return column_count


def _create_figure(width: float, height: float) -> Figure:
    figure = Figure((width, height), dpi=150)
    FigureCanvasAgg(figure)  # gives the layout one renderer to measure text with
    return figure


def _save_figure(figure: Figure, path: Path) -> None:
    # Run the layout once: a figure with a layout engine is drawn twice for each saved file.
    # The tight layout measures all text once, but twice with a `rect`, as the constrained one does.
    TightLayoutEngine(pad=0.5, rect=None).execute(figure)  # type: ignore[arg-type]
    figure.savefig(path)
    figure.savefig(path.with_suffix(".pdf"), metadata={"CreationDate": None})
