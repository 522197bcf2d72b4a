"""The panels of the layer ablation figure: gain by layer, beside GDV by layer."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from matplotlib.axes import Axes

from hcl_bench.report.gain_bars import plot_gain_bars, set_gain_axis
from hcl_bench.report.panels import COLORS, plot_gdv, set_layer_axis
from hcl_bench.report.rows import Row
from hcl_bench.statistics.verdicts import HypothesisTestResult

MODE_STYLES = {
    "only": {"label": "This head alone", "color": COLORS[3], "marker": "o"},
    "without": {"label": "All heads but this one", "color": COLORS[4], "marker": "v"},
}
MODE_OFFSETS = {"only": -0.08, "without": 0.08}  # so that the intervals do not overlap
LEGEND_HEIGHT = 0.15  # as a fraction of the range of the data

AblationResults = dict[tuple[str, str], HypothesisTestResult]  # by mode and layer


def iterate_ablation_panels(row: Row) -> Iterator[list[tuple[str, Callable[[Axes], None]]]]:
    """Yield the two titled panels of each variant whose layers were ablated."""
    results: dict[str, AblationResults] = defaultdict(dict)
    for cell, result in zip(row.cells, row.test_results, strict=True):
        if ablation := cell.results[-1].variant_record.ablation:
            results[cell.variant.removesuffix(f" {' '.join(ablation)}")][ablation] = result
    for cell, result in zip(row.cells, row.test_results, strict=True):
        if any(ablation.difference for ablation in results[cell.variant].values()):
            pair = replace(row, cells=[c for c in row.cells if c is cell or c is row.cells[0]])
            gains = partial(plot_gains, row=row, results=results[cell.variant], all_heads=result)
            yield [(f"{row.title}: {cell.name}", gains), (row.title, partial(plot_gdv, row=pair))]


def plot_gains(
    axes: Axes, row: Row, results: AblationResults, all_heads: HypothesisTestResult
) -> None:
    """Plot each ablation's difference from the reference, with its 95% interval."""
    ablated_layers = [layer for _, layer in results]
    order = dict.fromkeys([*row.conditions.model.hidden_layers, *ablated_layers])
    layers = [layer for layer in order if layer in ablated_layers]
    for mode in dict.fromkeys(mode for mode, _ in results):
        tests = [results.get((mode, layer), HypothesisTestResult()) for layer in layers]
        x = [index + MODE_OFFSETS[mode] for index in range(len(layers))]
        plot_gain_bars(axes, x, tests, **MODE_STYLES[mode])
    if all_heads.difference:
        axes.axhline(all_heads.difference.mean, color=COLORS[2], linestyle="--", label="All heads")
    set_layer_axis(axes, layers)
    axes.set_xlabel("Layer (bars are 95% intervals)")
    set_gain_axis(axes, row)
    # Below the axes, the legend would overlap long layer names.
    bottom, top = axes.get_ylim()
    axes.set_ylim(bottom, top + LEGEND_HEIGHT * (top - bottom))
    axes.legend(loc="upper center", ncols=3, fontsize="small", columnspacing=0.8, handletextpad=0.3)
