import math
import sys
from pathlib import Path

import pytest
from matplotlib.figure import Figure
from support import PINNED, make_setup

from hcl_bench.errors import UserError
from hcl_bench.report.ablation_plot import iterate_ablation_panels
from hcl_bench.report.building import Report
from hcl_bench.study.comparison import Comparison

MLP = (*PINNED, "model=mlp", "model.widths=[6,5,4,3]", "dataset.image_size=4", "epochs=10")


def get_runs(*overrides):
    return {t.variant: t.run for t in Comparison(make_setup(*MLP, *overrides)).make_plan().tasks}


def test_equal_compute_is_the_baseline_with_the_flops_of_the_costliest_variant():
    variants = "variants=[baseline,hcl,equal_compute]"
    # Forward, weight gradient and input gradient. The first layer's input needs no gradient.
    backbone_flops = 2 * (2 * 16 * 6 + 3 * (6 * 5 + 5 * 4 + 4 * 3 + 3 * 10))
    hcl_flops = backbone_flops + 2 * 3 * (6 + 5 + 4) * 10
    flops = [variant.sample_flops for variant in make_setup(*MLP, variants).variants.values()]
    assert flops == [backbone_flops, hcl_flops, backbone_flops]
    epochs = math.ceil(10 * hcl_flops / backbone_flops)
    assert get_runs(variants)["equal_compute"] == get_runs(f"epochs={epochs}")["baseline"]


def get_flops(*overrides):
    return [variant.sample_flops for variant in make_setup(*MLP, *overrides).variants.values()]


def test_repeated_setup_reuses_flop_counts(monkeypatch):
    expected = get_flops()
    monkeypatch.setitem(sys.modules, "torch.utils.flop_counter", None)  # an import now fails
    assert get_flops() == expected


def test_corrupt_flop_count_is_recomputed():
    expected = get_flops()
    first_path, _ = Path("outputs/.flop_cache").glob("*.json")
    first_path.write_text(first_path.read_text().replace('"sample_flops": ', '"sample_flops": 1'))
    assert get_flops() == expected


@pytest.mark.parametrize(
    "override", ["model.widths=[7,5,4,3]", "dataset.image_size=5", "heads.layers=[dense1]"]
)
def test_flop_count_is_not_reused_for_another_network(override):
    assert get_flops() != get_flops(override) == get_flops(override, "output_dir=empty")


def test_equal_compute_counts_every_view():
    runs = get_runs("variants=[contrastive,equal_compute]", "augment=true")
    assert runs["equal_compute"].recipe.epochs > 2 * runs["contrastive"].recipe.epochs


def test_layer_ablation_has_each_head_alone_and_all_heads_but_one():
    runs = get_runs("+experiment=layer_ablation")
    assert {name: "".join(head.layer[-1] for head in run.heads) for name, run in runs.items()} == {
        **{"baseline": "", "hcl": "123"},
        **{"hcl only dense1": "1", "hcl only dense2": "2", "hcl only dense3": "3"},
        **{"hcl without dense1": "23", "hcl without dense2": "13", "hcl without dense3": "12"},
    }


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("+experiment=layer_ablation heads.layers=[dense1]", "two or more layers"),
        ("variants=[hcl,equal_compute] +grid.epochs=[1,2]", "grid.epochs must be unset"),
    ],
)
def test_impossible_derived_variant_is_rejected(overrides, message):
    with pytest.raises(UserError, match=message):
        get_runs(*overrides.split())


def test_report_has_the_gain_of_each_ablation_and_the_training_flops():
    recipe = ("optimizer=adamw", "batch_size=32", "epochs=4", "seeds=[0,1]", "probe_samples=0")
    setup = make_setup(*MLP, "+experiment=layer_ablation", "model.widths=[32,32,32,32]", *recipe)
    report = Report(Comparison(setup).carry_out())
    table = report.frames["table"].set_index("variant")
    sample_count = len(setup.workload.dataset.train)
    for name, variant in setup.variants.items():
        assert table.train_flops[name] == variant.sample_flops * sample_count * 4
    for line in report.tables["ranking"]:
        assert line["Training FLOPs"] and "flops" not in line["Chosen"]

    (((_, plot_gains), (_, plot_gdv)),) = iterate_ablation_panels(report.rows[0])
    gain_axes, gdv_axes = Figure().subplots(1, 2)
    plot_gains(gain_axes)
    plot_gdv(gdv_axes)
    for mode, bars in zip(("only", "without"), gain_axes.containers, strict=True):
        expected = [table.difference[f"hcl {mode} dense{depth}"] for depth in (1, 2, 3)]
        assert list(bars.lines[0].get_ydata()) == expected
    assert gdv_axes.get_legend_handles_labels()[1] == [" Baseline", " HCL"]
