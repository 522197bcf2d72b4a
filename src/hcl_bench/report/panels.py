"""Plots of one row on one Axes. Lines are means over seeds, bands ± one standard deviation."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from hcl_bench.heads.head import FINE, OUTPUT, Head
from hcl_bench.report.frames import compute_layer_differences, count_confusions
from hcl_bench.report.names import METRIC_NAMES
from hcl_bench.report.rows import VARIANT_ORDER, Cell, Row
from hcl_bench.settings.points import SYMBOLS, Point, format_value, get_sort_key
from hcl_bench.storage.results import Result

# Okabe and Ito's palette, which is color-blind safe, with one marker per color for print.
COLORS = ("#0072B2", "#56B4E9", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#000000", "#999999")
MARKERS = "ovsD^PX*"
MAX_LABELED_CLASSES = 20


def plot_gdv(axes: Axes, row: Row, level: str | None = None) -> None:
    for cell in _get_reported_cells(row):
        layers = [result.measured.layers for result in cell.reported]
        values = [[e.coarse_gdv[level] if level else e.gdv for e in run] for run in layers]
        _plot_band(axes, row, cell, values, has_markers=True)
        set_layer_axis(axes, [entry.layer for entry in layers[0]])
    axes.set_ylabel(f"GDV{f' by {level}' if level else ''} (lower is better)")


def plot_probes(axes: Axes, row: Row) -> None:
    for cell in _get_reported_cells(row):
        hidden = [[e for e in r.measured.layers if e.probe_acc is not None] for r in cell.reported]
        values = [[entry.probe_acc or 0 for entry in run] for run in hidden]
        _plot_band(axes, row, cell, values, has_markers=True)
        set_layer_axis(axes, [entry.layer for entry in hidden[0]])
    axes.set_ylabel("Probe test accuracy, % (higher is better)")


def plot_layer_differences(axes: Axes, row: Row, quantity: str) -> None:
    """Plot `quantity` minus the reference's by layer, with 95% intervals over seeds."""
    cells = [cell for cell in _get_reported_cells(row) if cell is not row.cells[0]]
    for index, cell in enumerate(cells):
        if differences := compute_layer_differences(row, cell, quantity):
            x = np.arange(len(differences)) + 0.5 * ((index + 0.5) / len(cells) - 0.5)
            half_widths = [
                d.compute_interval()[1] - d.mean if d.pairs > 1 else 0 for d in differences.values()
            ]
            means = [difference.mean for difference in differences.values()]
            axes.errorbar(x, means, half_widths, capsize=2, **_get_line_style(row, cell))
            set_layer_axis(axes, list(differences))
    axes.axhline(0, color="black", linewidth=0.8)
    name, direction = ("GDV", "lower") if quantity == "gdv" else ("Probe accuracy", "higher")
    axes.set_ylabel(f"{name} minus {row.cells[0].name}'s\n({direction} is better)")


def plot_confusion_matrix(axes: Axes, cell: Cell) -> None:
    names = cell.class_names
    counts = count_confusions(cell).unstack(fill_value=0)
    counts = counts.reindex(index=range(len(names)), columns=range(len(names)), fill_value=0)
    percentages = 100 * counts.div(counts.sum(axis=1), axis=0).fillna(0).to_numpy()
    image = axes.imshow(percentages, cmap="Blues", vmin=0, vmax=100, aspect="auto")
    axes.grid(visible=False)
    axes.set(xlabel="Predicted class", ylabel="True class (percent of its samples)")
    if len(names) > MAX_LABELED_CLASSES:
        # Use an inset: a colorbar that takes space from the panel grid breaks its layout.
        axes.figure.colorbar(image, cax=axes.inset_axes((1.03, 0, 0.04, 1)))
        return
    short_names = [name if len(name) <= 14 else f"{name[:13]}…" for name in names]
    axes.set_xticks(range(len(names)), short_names, **get_tick_rotation(short_names))
    axes.set_yticks(range(len(names)), short_names)
    for true, predicted in np.argwhere(percentages >= 0.5).tolist():
        color = "white" if percentages[true, predicted] > 55 else "black"
        text = f"{percentages[true, predicted]:.0f}"
        axes.text(
            predicted, true, text, color=color, ha="center", va="center", size=7, in_layout=False
        )


def plot_heads(axes: Axes, row: Row) -> None:
    """Plot each head's test accuracy, with a separate line for each label level."""
    order = [*row.conditions.model.hidden_layers]
    for cell in row.cells:
        order += [head.layer for result in cell.reported for head in result.run.heads]
    order = [*dict.fromkeys([*order, OUTPUT])]
    for cell in _get_reported_cells(row):
        heads, accuracies = cell.reported[0].run.heads, cell.reported[0].measured.test_acc
        outputs = [head for head in (*heads, Head(OUTPUT)) if head.name in accuracies]
        for target in dict.fromkeys(head.target for head in outputs):
            layers = sorted((h.layer for h in outputs if h.target == target), key=order.index)
            names = layers if target == FINE else [f"{layer}:{target}" for layer in layers]
            values = [[r.measured.test_acc[name] for name in names] for r in cell.reported]
            style = _get_line_style(row, cell)
            if target != FINE:
                style |= {"label": f"{style['label']}, {target}", "linestyle": ":", "mfc": "white"}
            x = [order.index(layer) for layer in layers]
            axes.errorbar(x, *_compute_mean_and_std(values), capsize=2, **style)
    set_layer_axis(axes, order)
    axes.set_ylabel("Head test accuracy, % (higher is better)")


def plot_validation_curve(axes: Axes, row: Row) -> None:
    for cell in _get_reported_cells(row):
        _plot_band(axes, row, cell, _get_histories(cell, "val_acc", OUTPUT), x_start=1)
    _set_epoch_axis(axes, "Epoch", "Validation accuracy, % (higher is better)")


def plot_loss_curve(axes: Axes, row: Row, coarse: bool = False, closing: bool = False) -> None:
    means: list[float] = []
    for cell in _get_reported_cells(row):
        output = cell.reported[0].get_output_name(coarse)
        # The loss of an untrained output would dominate the scale.
        if output is None or not (coarse or cell.trains_output):
            continue
        mean, std = _compute_mean_and_std(_get_histories(cell, "train_loss", output, closing))
        if not len(mean):  # a variant without a closing phase
            continue
        bar_stride = max(1, len(mean) // 12, min(len(row.cells), len(mean) // 4))
        error_every = row.cells.index(cell) % bar_stride, bar_stride  # staggered against overlap
        style = _get_line_style(row, cell, has_markers=len(mean) < 3)
        epochs = np.arange(len(mean)) + 1
        axes.errorbar(epochs, mean, std, errorevery=error_every, capsize=2, **style)
        means += mean.tolist()
    if means and max(means) > 30 * min(means) > 0:  # a linear scale would hide late epochs
        axes.set_yscale("log")
        axes.set_ylim(min(means) / 3, max(means) * 2)
        axes.yaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()  # they take longer to draw than the rest of the panel
    if closing and means:  # the error bars of these flat curves fill the axes
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.16), ncols=3, fontsize="small")
    target = "Coarse" if coarse else "Final"
    _set_epoch_axis(
        axes, "Closing epoch" if closing else "Epoch", f"{target} training loss (lower is better)"
    )


def plot_accuracy_boxes(axes: Axes, row: Row, coarse: bool) -> None:
    cells = [cell for cell in _get_reported_cells(row) if cell.get_scores(coarse=coarse)]
    plotted_cells = [c for c in cells if coarse or c.trains_output] or cells
    for index, cell in enumerate(plotted_cells):
        color = {"color": _get_line_style(row, cell)["color"]}
        values = cell.get_scores(coarse=coarse)
        axes.boxplot(values, positions=[index], widths=0.5, boxprops=color, medianprops=color)
    axes.set_xticks(range(len(plotted_cells)), [cell.name for cell in plotted_cells])
    target = "Coarse" if coarse else "Final"
    axes.set_ylabel(f"{target} test {METRIC_NAMES[row.conditions.metric]}, %")
    if omitted := [cell.name for cell in cells if cell not in plotted_cells]:
        axes.set_xlabel(f"Not shown: {', '.join(omitted)}, whose output is never trained")


def plot_early_exit(axes: Axes, row: Row) -> None:
    for cell in _get_reported_cells(row):
        measurements = [result.measured for result in cell.reported]
        curves = [
            [(point.multiply_adds, point.test_acc) for point in run.early_exit]
            or [(run.multiply_adds, run.test_acc[OUTPUT])]
            for run in measurements
        ]
        cost, accuracy = np.mean(curves, axis=0).T
        axes.plot(cost / 1e6, accuracy, **_get_line_style(row, cell))
    axes.set(xlabel="Million multiply-adds per sample (fewer is better)")
    axes.set(ylabel="Test accuracy, % (higher is better)")


def plot_search_axis(axes: Axes, row: Row, name: str) -> None:
    """Plot every trial as a dot, and for each search a line through its best trial by `name`."""
    cells = [cell for cell in row.cells if name in cell.searched_values]
    values = sorted({v for cell in cells for v in cell.searched_values[name]}, key=get_sort_key)
    marker_help = "○ chosen, × diverged"
    for index, cell in enumerate(cells):
        style, shift = _get_line_style(row, cell), 0.3 * ((index + 0.5) / len(cells) - 0.5)
        if len(cell.searches) > 1:
            style |= {"linewidth": 0.8, "markersize": 3, "alpha": 0.7}
            marker_help = "a line per seed; ○ chosen, × diverged"
        for search in cell.searches:
            trials, confirmations = (
                {p: (values.index(p[name]) + shift, y) for p, y in scores.items() if name in p}
                for scores in _compute_search_scores(search.results)
            )
            _plot_search(axes, trials, confirmations, search.choice, style)
            style.pop("label", None)  # one legend entry per variant
            if confirmations:
                marker_help = "○ chosen, + confirmation, × diverged"
    labels = [format_value(value) for value in values]
    axes.set_xticks(range(len(values)), labels, **get_tick_rotation(labels))
    axes.set_xlabel(f"{SYMBOLS.get(name, name)} ({marker_help})")
    axes.set_ylabel(f"Validation {METRIC_NAMES[row.conditions.metric]}, % (higher is better)")


def _plot_search(
    axes: Axes,
    trials: dict[Point, tuple[float, float]],
    confirmations: dict[Point, tuple[float, float]],
    choice: Point | None,
    style: dict[str, Any],
) -> None:
    """Plot one search. `trials` and `confirmations` map each point to its (x, score)."""
    # After sorting, the highest score at each x overwrites the others.
    best = dict(sorted(xy for xy in trials.values() if not np.isnan(xy[1])))
    axes.plot(list(best), list(best.values()), **style)
    axes.plot(*zip(*trials.values(), strict=True), ".", color=style["color"], alpha=0.35)
    if confirmations:
        axes.plot(*zip(*confirmations.values(), strict=True), "+", color=style["color"])
    for x in {x for x, score in (*trials.values(), *confirmations.values()) if np.isnan(score)}:
        # Diverged runs have no score, so mark them on the x-axis.
        axes.plot(x, 0.02, "x", color=style["color"], transform=axes.get_xaxis_transform())
    if choice is not None and (chosen := (trials | confirmations).get(choice)):
        axes.plot(*chosen, "o", markersize=11, mfc="none", color=style["color"])


def _compute_search_scores(
    results: Sequence[Result],
) -> tuple[dict[Point, float], dict[Point, float]]:
    """Return validation scores by point: of the trials, and of the longer confirmation runs.

    Only studies of format 2 have confirmation runs. A sweep has no search runs,
    so its final runs count as trials.
    """
    trials, confirmations = {}, {}
    trial_epochs = min(result.run.recipe.epochs for result in results)
    for point in dict.fromkeys(result.trial.point for result in results):
        runs = [result for result in results if result.trial.point == point]
        search_runs = [result for result in runs if not result.is_final]
        full_runs = [
            r for r in search_runs if "epochs" not in point and r.run.recipe.epochs > trial_epochs
        ]
        if full_runs:
            confirmations[point] = _compute_mean_score(full_runs)
        if not full_runs or len(search_runs) > len(full_runs):
            trials[point] = _compute_mean_score(search_runs[:1] or runs)
    return trials, confirmations


def _compute_mean_score(results: Sequence[Result]) -> float:
    """Return the mean validation score, or NaN if all of `results` diverged or failed."""
    percents = [score.percent for r in results if (score := r.record.validation_score)]
    return fmean(percents) if percents else np.nan


def _get_reported_cells(row: Row) -> list[Cell]:
    return [cell for cell in row.cells if cell.reported]


def _get_line_style(row: Row, cell: Cell, has_markers: bool = True) -> dict[str, Any]:
    """Return the line style: a fixed color for VARIANT_ORDER, and an unused color otherwise."""
    labels = [other.label for other in row.cells]
    if cell.label in VARIANT_ORDER:
        index = VARIANT_ORDER.index(cell.label)
    else:
        used_indices = [VARIANT_ORDER.index(label) for label in labels if label in VARIANT_ORDER]
        free_indices = [index for index in (2, 3, 4, 5, 6, 7, 1, 0) if index not in used_indices]
        custom_labels = [label for label in labels if label not in VARIANT_ORDER]
        index = free_indices[custom_labels.index(cell.label) % len(free_indices)]
    marker = MARKERS[index] if has_markers else None
    label = f" {cell.name}"  # without the space, a legend would skip a name that starts with "_"
    return {"color": COLORS[index], "marker": marker, "markersize": 4, "label": label}


def _get_histories(
    cell: Cell, quantity: str, output: str, closing: bool = False
) -> list[list[float]]:
    records = (result.record for result in cell.reported)
    histories = (record.closing_history if closing else record.history for record in records)
    return [[getattr(epoch, quantity)[output] for epoch in history] for history in histories]


def _compute_mean_and_std(runs: Sequence[Sequence[float]]) -> tuple[np.ndarray, np.ndarray]:
    """Reduce `runs` over seeds, truncated to the shortest so that all points share seeds."""
    min_length = min(map(len, runs))
    values = np.array([run[:min_length] for run in runs], dtype=float)
    return values.mean(axis=0), values.std(axis=0, ddof=int(len(runs) > 1))


def _plot_band(
    axes: Axes,
    row: Row,
    cell: Cell,
    runs: list[list[float]],
    has_markers: bool = False,
    x_start: int = 0,
) -> None:
    mean, std = _compute_mean_and_std(runs)
    x, style = (
        x_start + np.arange(len(mean)),
        _get_line_style(row, cell, has_markers or len(mean) < 3),
    )
    axes.plot(x, mean, **style)
    axes.fill_between(x, mean - std, mean + std, color=style["color"], alpha=0.2, linewidth=0)


def get_tick_rotation(labels: list[str]) -> dict[str, Any]:
    is_crowded = sum(map(len, labels)) > 36
    return {"rotation": 40, "ha": "right", "rotation_mode": "anchor"} if is_crowded else {}


def set_layer_axis(axes: Axes, layers: list[str]) -> None:
    axes.set_xticks(range(len(layers)), layers, **get_tick_rotation(layers))
    axes.set_xlabel("Layer")


def _set_epoch_axis(axes: Axes, x_label: str, y_label: str) -> None:
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    axes.set(xlabel=x_label, ylabel=y_label)
