"""The panels of the gain curve figure."""

import textwrap
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

from matplotlib.axes import Axes
from matplotlib.transforms import ScaledTranslation

from hcl_bench.report.gain_bars import plot_gain_bars, set_gain_axis
from hcl_bench.report.gain_curves import GainCurve
from hcl_bench.report.names import (
    format_qualifier,
    format_tunings,
)
from hcl_bench.report.panels import COLORS, MARKERS, get_tick_rotation
from hcl_bench.settings.points import format_value

MIN_LOG_SCALE_RATIO = 8  # of the largest to the smallest value on the x-axis
MAX_SHORT_NAME_LENGTH = 17  # three such legend entries fit below a panel
LINE_OFFSET_INCHES = 0.05  # between the curves of a panel, so that their intervals do not overlap


def list_gain_panels(curves: Sequence[GainCurve]) -> list[tuple[str, Callable[[Axes], None]]]:
    """Return titled panels: a line per variant or, with a second swept setting, a panel for it."""
    has_many_labels = len({curve.label for curve in curves}) > 1
    groups = defaultdict(list)
    for curve in curves:
        row, variant = curve.first.row, curve.first.cell.name * has_many_labels
        groups[curve.setting, row.conditions.metric, row.cells[0].label, variant].append(curve)
    panels: list[tuple[str, Callable[[Axes], None]]] = []
    # Panels that differ only in the variant share their y-range.
    y_values = defaultdict[object, list[float]](list)
    for key, group in groups.items():
        tests = [point.test_result for curve in group for point in curve.points.values()]
        y_values[key[:-1]] += [bound for test in tests for bound in test.interval or ()]
    for key, group in groups.items():
        common_parts = [p for p in group[0].label if all(p in curve.label for curve in group)]
        names = [
            ", ".join(p for p in curve.label if p not in common_parts) or curve.first.cell.name
            for curve in group
        ]
        title = ": ".join(filter(None, (", ".join(common_parts), key[-1])))
        plot = partial(plot_gain_curves, curves=group, names=names, y_values=y_values[key[:-1]])
        panels.append((title, plot))
    return panels


def plot_gain_curves(
    axes: Axes, curves: Sequence[GainCurve], names: Sequence[str], y_values: Sequence[float]
) -> None:
    """Plot each curve's differences with their 95% intervals, on a y-axis that spans `y_values`."""
    values = sorted({value for curve in curves for value in curve.points})
    if values[0] > 0 and values[-1] >= MIN_LOG_SCALE_RATIO * values[0]:
        axes.set_xscale("log")
        axes.minorticks_off()
    axes.update_datalim([(values[0], y) for y in y_values])
    for index, (curve, name) in enumerate(zip(curves, names, strict=True)):
        tests = [point.test_result for point in curve.points.values()]
        color, marker = COLORS[(index + 2) % len(COLORS)], MARKERS[index % len(MARKERS)]
        bars = plot_gain_bars(
            axes, list(curve.points), tests, color=color, marker=marker, label=f" {name}"
        )
        inches = LINE_OFFSET_INCHES * (index - (len(curves) - 1) / 2)
        offset = ScaledTranslation(inches, 0, axes.figure.dpi_scale_trans)
        for artist in bars.get_children():
            artist.set_transform(axes.transData + offset)
    ncols = 3 if max(map(len, names)) <= MAX_SHORT_NAME_LENGTH else 2
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.3), ncols=ncols, fontsize="small")
    set_gain_axis(axes, curves[0].first.row)
    labels = [format_value(value) for value in values]
    axes.set_xticks(values, labels, **get_tick_rotation(labels))

    followers = ", ".join(dict.fromkeys(name for curve in curves for name in curve.followers))
    tunings = [t for curve in curves for point in curve.points.values() for t in point.tunings]
    lines = (
        curves[0].setting + f" (with it changes {followers})" * bool(followers),
        f"95% intervals{format_qualifier(*tunings)}; {format_tunings(*tunings)}",
    )
    axes.set_xlabel("\n".join(textwrap.fill(line, 56) for line in lines))
