"""The overview figure: each difference with its interval and equivalence margin."""

import textwrap
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from hcl_bench.report.conclusions import Conclusion, correct_across_table
from hcl_bench.report.names import METRIC_NAMES, format_tunings, format_verdict, get_variant_phrase

VERDICT_COLORS = {"better": "#009E73", "worse": "#D55E00", "equivalent": "#0072B2"}
NEUTRAL_COLOR, MARGIN_COLOR = "#555555", "#E3ECF4"


def select_plottable(conclusions: Sequence[Conclusion]) -> list[Conclusion]:
    """Exclude variants with an untrained output, whose differences would dominate the scale."""
    return [conclusion for conclusion in conclusions if conclusion.cell.trains_output]


def plot_differences(axes: Axes, conclusions: Sequence[Conclusion]) -> None:
    significance = correct_across_table(conclusions)
    plotted, has_paper_gain = select_plottable(conclusions), False
    for index, conclusion in enumerate(plotted):
        test_result = conclusion.test_result
        color = VERDICT_COLORS.get(test_result.verdict, NEUTRAL_COLOR)
        if test_result.margin:
            axes.barh(index, 2 * test_result.margin, 0.7, -test_result.margin, color=MARGIN_COLOR)
        if test_result.interval:
            axes.hlines(index, *test_result.interval, color=color, linewidth=2)
        if test_result.difference:
            axes.plot(test_result.difference.mean, index, "o", color=color)
        if (gain := conclusion.row.get_paper_gain(conclusion.cell)) is not None:
            axes.plot(gain, index, "D", color="black", mfc="white", markersize=5)
            has_paper_gain = True
        verdict = format_verdict(
            test_result.verdict,
            test_result.is_partial,
            conclusion.qualifier,
            significance.get(id(conclusion.cell)),
        )
        transform = axes.get_yaxis_transform()
        axes.text(1.01, index, verdict or "one seed", color=color, va="center", transform=transform)

    axes.axvline(0, color="black", linewidth=0.8)
    axes.use_sticky_edges = False
    axes.set_yticks(range(len(plotted)), _format_labels(plotted))
    axes.set_ylim(len(plotted) - 0.4, -0.6)
    axes.grid(axis="y", visible=False)
    metrics = {METRIC_NAMES[conclusion.row.conditions.metric] for conclusion in plotted}
    references = {get_variant_phrase(conclusion.row.cells[0].label) for conclusion in plotted}
    reference = references.pop() if len(references) == 1 else "the reference"
    tunings = {format_tunings(*conclusion.tunings) for conclusion in plotted}
    tuning = f" ({tunings.pop()})" if len(tunings) == 1 else ""
    axes.set_xlabel(f"Points of test {' or '.join(sorted(metrics))} above {reference}{tuning}")
    legend_entries = [
        Line2D([], [], color=NEUTRAL_COLOR, marker="o", label="Difference, with its 95% interval"),
        Patch(color=MARGIN_COLOR, label="Margin of equivalence"),
        Line2D([], [], color="black", mfc="white", marker="D", ls="", label="The paper's gain"),
    ]
    visibility = (
        True,
        any(conclusion.test_result.margin for conclusion in plotted),
        has_paper_gain,
    )
    handles = [
        handle for handle, is_visible in zip(legend_entries, visibility, strict=True) if is_visible
    ]
    axes.legend(handles=handles, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3)


def _format_labels(plotted: Sequence[Conclusion]) -> list[str]:
    """Return the y-axis labels, omitting the row or the variant if all labels share it."""
    has_many_rows = len({id(conclusion.row) for conclusion in plotted}) > 1
    has_many_variants = (
        len({conclusion.cell.name for conclusion in plotted}) > 1 or not has_many_rows
    )
    parts = ([c.row.title] * has_many_rows + [c.cell.name] * has_many_variants for c in plotted)
    labels = [": ".join(part) for part in parts]
    tunings = [format_tunings(*conclusion.tunings) for conclusion in plotted]
    if len(set(tunings)) > 1:
        labels = [f"{label} ({tuning})" for label, tuning in zip(labels, tunings, strict=True)]
    return [textwrap.fill(label, 60) for label in labels]
