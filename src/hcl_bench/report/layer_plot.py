"""The figure of `analyze`: GDV and probe accuracy by layer, with a line for each model."""

from itertools import cycle
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from hcl_bench.report.panels import COLORS, MARKERS, set_layer_axis
from hcl_bench.report.style import use_figure_style

Y_LABELS = {"gdv": "GDV (lower is better)", "probe_acc": "Probe accuracy, % (higher is better)"}


def plot_layers(frame: pd.DataFrame, path: Path) -> None:
    """Save the figure at `path`. Models with different layers are aligned by relative depth."""
    models = [(str(name), layers) for name, layers in frame.groupby("model", sort=False)]
    have_same_layers = len({tuple(layers["layer"]) for _, layers in models}) == 1
    with use_figure_style():
        figure = Figure((9, 3.6), dpi=150, layout="constrained")
        for axes, (quantity, label) in zip(figure.subplots(1, 2), Y_LABELS.items(), strict=True):
            for (name, layers), color, marker in zip(
                models, cycle(COLORS[::2] + COLORS[1::2]), cycle(MARKERS)
            ):
                x = range(len(layers)) if have_same_layers else layers["depth"]
                axes.plot(x, layers[quantity], color=color, marker=marker, label=f" {name}")
            axes.set(xlabel="Relative depth", ylabel=label)
            if have_same_layers:
                set_layer_axis(axes, list(models[0][1]["layer"]))
            axes.legend()
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path)
