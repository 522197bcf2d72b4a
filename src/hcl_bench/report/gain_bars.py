"""The error bars and the y-axis of the plots of gains over a reference."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.container import ErrorbarContainer

from hcl_bench.report.names import METRIC_NAMES, get_variant_phrase
from hcl_bench.report.rows import Row
from hcl_bench.statistics.verdicts import HypothesisTestResult


def plot_gain_bars(
    axes: Axes, x: Sequence[float], tests: Sequence[HypothesisTestResult], **style: Any
) -> ErrorbarContainer:
    """Plot each test's difference with its 95% interval. A test without one leaves a gap."""
    means = [test.difference.mean if test.difference else np.nan for test in tests]
    half_widths = [np.ptp(test.interval or 0) / 2 for test in tests]
    return axes.errorbar(x, means, half_widths, capsize=2, elinewidth=1, markersize=4, **style)


def set_gain_axis(axes: Axes, row: Row) -> None:
    """Draw the zero line, and label the y-axis with the metric and the reference of `row`."""
    axes.axhline(0, color="black", linewidth=0.8)
    metric, reference = METRIC_NAMES[row.conditions.metric], get_variant_phrase(row.cells[0].label)
    axes.set_ylabel(f"Points of test {metric}\nabove {reference}")
