from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import stats
from support import PINNED, make_result, run_tiny_study, save_image_set, save_newsgroups

from hcl_bench.report import figures, panels, style
from hcl_bench.report.building import Report
from hcl_bench.report.formats import escape_markdown
from hcl_bench.report.rows import Cell, Row
from hcl_bench.report.tables import build_comparison_table


def get_table_entries(*records, **options):
    return Report(records, **options).frames["table"].to_dict("records")


@pytest.mark.parametrize(("gain", "verdict"), [(3, "better"), (0, "undecided"), (-3, "worse")])
def test_statistics_match_scipy(gain, verdict):
    random = np.random.default_rng(1)
    baseline = random.normal(70, 5, 6)
    hcl = baseline + random.normal(gain, 1, 6)
    records = [make_result("baseline", seed, score) for seed, score in enumerate(baseline)]
    records += [
        make_result("hcl", seed, hcl[seed]) for seed in (4, 2, 0, 1, 3)
    ]  # seed 5 has no pair
    reference, variant = get_table_entries(*records)
    interval = stats.ttest_rel(hcl[:5], baseline[:5]).confidence_interval()
    assert (variant["ci_low"], variant["ci_high"]) == pytest.approx(tuple(interval))
    assert (reference["mean"], reference["std"]) == pytest.approx(
        (baseline[:5].mean(), stats.tstd(baseline[:5]))
    )
    assert (variant["verdict"], reference["paper"], variant["paper"]) == (verdict, 66.2, 71.5)


def test_single_variant_omits_baseline_column():
    (line,) = Report([make_result("hcl", 0, 60)]).tables["table"]
    assert (line["With heads"], "Baseline" in line) == ("60.00", False)


@pytest.mark.parametrize(("seeds", "verdict"), [(2, "undecided"), (6, "better")])
def test_verdict_on_equal_differences_depends_on_seed_count(seeds, verdict):
    records = [make_result("baseline", seed, 1 + seed / 3) for seed in range(seeds)]
    records += [make_result("hcl", seed, 1.1 + seed / 3) for seed in range(seeds)]
    assert get_table_entries(*records)[1]["verdict"] == verdict


def test_single_seed_has_no_interval_or_verdict():
    (line,) = Report([make_result("baseline", 0, 50), make_result("hcl", 0, 60)]).tables["table"]
    assert (line["Baseline"], line["Difference"]) == ("50.00", "+10.00")
    assert "Verdict" not in line


@pytest.mark.parametrize(
    ("change", "label"),
    [
        ({"budget": "smoke", "recipe": {"epochs": 2}}, "budget=smoke"),
        ({"recipe": {"epochs": 2}}, "epochs=2"),
        ({"recipe": {"augment": True}}, "augmented"),
        (
            {"dataset": {"name": "cifar10", "builtin": True, "fingerprint": "g"}},
            "dataset.fingerprint=g",
        ),
    ],
)
def test_different_conditions_give_separate_rows(change, label):
    table = get_table_entries(
        make_result("baseline", 0, 10), make_result("baseline", 1, 90, **change)
    )
    assert sorted(line["mean"] for line in table) == [10, 90]
    assert [line["setting"] for line in table if line["mean"] == 90] == [label]


def test_row_label_prefers_primary_to_derived_settings():
    records = [
        make_result("baseline", 0, dataset=data | {"name": "20newsgroups", "builtin": True})
        for data in (
            {"fingerprint": "f", "train_size": 10, "split": "bydate"},
            {"fingerprint": "g", "train_size": 13, "split": "paper"},
        )
    ]
    labels = [line["setting"] for line in get_table_entries(*records)]
    assert labels == ["dataset.split=bydate", "dataset.split=paper"]


def run_paper_row(*options):
    full_size = ("train_size=null", "test_size=null", "epochs=1", "probe_samples=0")
    return run_tiny_study(*PINNED, *full_size, "dataset=cifar10", "variants=[baseline]", *options)


@pytest.mark.parametrize(
    ("options", "label"),
    [
        (["model=lenet5"], ""),
        (["model=hinton"], ""),
        (["model=resnet18"], ""),
        (["model=resnet18", "model.width=4"], "model.width=4"),
        (["model=lenet5", "model.activation=tanh"], "model.activation=tanh"),
        (["model=lenet5", "dataset.image_size=16"], "dataset.input_shape=[3,16,16]"),
        (["model=lenet5", "train_size=20"], "train_size=10"),  # the rest validate
        (["model=lenet5", "test_size=20"], "test_size=20"),
        (["model=lenet5", "train_size=999"], ""),
    ],
)
def test_row_label_lists_deviations_from_paper(options, label):
    save_image_set("cifar10", per_class=3)
    (line,) = get_table_entries(*run_paper_row(*options))
    assert line["setting"] == label


def test_default_mlp_matches_paper_settings():
    save_newsgroups()
    options = ("dataset=20newsgroups", "model=mlp", "variants=[final_only]")
    (line,) = get_table_entries(*run_paper_row(*options))
    assert (line["paper"], line["setting"]) == (69.09, "")


def test_row_label_lists_deviation_when_latest_study_has_no_paper_score():
    save_image_set("cifar10", per_class=3)
    tanh = "model.activation=tanh"
    table = get_table_entries(*run_paper_row(tanh), *run_paper_row(tanh, "variants=[placebo]"))
    assert [line["setting"] for line in table] == [tanh, tanh]


def test_row_label_lists_swept_deviation_once():
    save_image_set("cifar10", per_class=3)
    records = [run_paper_row(f"model.pooling={kind}")[0] for kind in ("average", "max")]
    labels = [line["setting"] for line in get_table_entries(*records)]
    assert labels == ["model.pooling=average", "model.pooling=max"]


def test_table_shows_fixed_value_of_setting_searched_in_another_row():
    searched = run_tiny_study(*PINNED, "epochs=1", "+grid.momentum=[0.5]")
    fixed = run_tiny_study(*PINNED, "epochs=1", "momentum=0", "+variant.hcl.momentum=0.8")
    table = Report([*searched, *fixed]).tables["table"]
    assert sorted(line["momentum"] for line in table) == ["0 / 0.8", "0.5 / 0.5"]


def test_head_kinds_give_separate_cells():
    records = [
        *run_tiny_study(*PINNED),
        *run_tiny_study(*PINNED, "variants=[hcl]", "heads.kind=pooled"),
    ]
    expected = ["baseline", "hcl kind=pooled", "hcl kind=slow"]
    assert [line["variant"] for line in get_table_entries(*records)] == expected


def test_alpha_sweep_labels_variants_with_alpha():
    options = (*PINNED, "model=mlp", "variants=[simultaneous]", "epochs=30", "lr=0.1")
    records = [run_tiny_study(*options, f"branches.alpha={alpha}")[0] for alpha in (0.3, 0.7)]
    by_label = {line["variant"]: line["mean"] for line in get_table_entries(*records)}
    assert (
        by_label["simultaneous alpha=0.3"] == records[0].get_accuracy() != records[1].get_accuracy()
    )


def test_report_lists_missing_results_and_grid_boundaries():
    search = [make_result("baseline", 9, val=lr, lr=lr, stage="search") for lr in (1.0, 2.0)]
    records = [
        *search,
        make_result("baseline", 0, lr=2.0),
        make_result("hcl", 0, status="diverged"),
    ]
    report = Report(records, whole_table1=True)
    assert "Baseline has lr=2 on the edge of its grid;" in report.notes[0]
    assert "HCL has no usable run" in str(report.problems[0])
    results = [line["With heads"] for line in report.tables["table"]]
    assert results == ["no result"] * 5 + ["no usable run"] + ["no result"] * 7


def test_interval_bound_rounded_to_zero_keeps_sign():
    runs = [make_result(variant, seed) for variant in ("baseline", "hcl") for seed in (0, 1)]
    frame = Report(runs).frames["table"].assign(difference=-0.35, ci_low=-0.7, ci_high=-0.001)
    assert build_comparison_table(frame, [])[0]["Difference [95% CI]"] == "-0.35 [-0.70, -0.00]"


def test_search_plot_separates_confirmation_runs_from_trials():
    def make_trial(lr, val, epochs, stage="search"):
        return make_result("baseline", 0, val=val, lr=lr, stage=stage, recipe={"epochs": epochs})

    results = [
        make_trial(*trial) for trial in ((1.0, 60, 1), (2.0, 61, 1), (2.0, 70, 3), (4.0, 71, 3))
    ]
    results.append(final := make_trial(4.0, 75, 3, "final"))
    row = Row(
        final.study.conditions, "", {}, [Cell("baseline", "baseline", results, final.trial.point)]
    )
    panels.plot_search_axis(axes := Figure().add_subplot(), row, "lr")
    points_by_marker = {line.get_marker(): line.get_xydata().tolist() for line in axes.lines[1:]}
    assert points_by_marker == {".": [[0, 60], [1, 61]], "+": [[1, 70], [2, 71]], "o": [[2, 71]]}


def test_user_defined_names_are_escaped():
    name = r"=<script>a|b_c & 5% $\bad{$"
    Report(
        [
            make_result("baseline", 0, dataset={"name": name}),
            make_result("_" + name, 0, dataset={"name": name}),
        ]
    ).write(Path("r"))
    assert "<script>" not in Path("r/report.html").read_text("utf-8")
    assert r"b\_c \& 5\% \$\textbackslash{}bad\{\$" in Path("r/table.tex").read_text("utf-8")
    assert r"=\<script\>a\|b_c" in Path("r/table.md").read_text("utf-8")
    assert set(pd.read_csv("r/runs.csv")["dataset"]) == {"'" + name}
    assert Path("r/gdv__script_a_b_c_5_bad_.png").exists()
    assert escape_markdown("[a](b) _c_ [1, 2]") == r"[a]\(b) \_c\_ [1, 2]"


def test_latex_table_has_heading_per_row_and_line_per_variant():
    scores = {"baseline": (70, 71, 72), "hcl": (60, 61.5, 62)}
    results = [make_result(v, seed, x) for v in scores for seed, x in enumerate(scores[v])]
    Report(results).write(Path("r"))
    lines = Path("r/table.tex").read_text("utf-8").splitlines()
    heading, *body = lines[lines.index(r"\midrule") + 1 : lines.index(r"\bottomrule")]
    assert r"\textit{CIFAR-10, LeNet-5, protocol fixed} (nothing tuned; 3 seeds)" in heading
    assert body == [
        r"Baseline & 71.00 $\pm$ 1.00 &  &  & 66.2 \\",
        r"HCL & 61.17 $\pm$ 1.04 & $-$9.83 {[}$-$10.55, $-$9.12{]} & worse$^*$ & 71.5 \\",
    ]


def test_table_shows_values_given_per_variant():
    options = ("+variant.baseline.lr=0.02", "+variant.hcl.lr=0.04", "+variant.hcl.lam=2")
    (line,) = Report(run_tiny_study(*options, "seeds=[0]", "epochs=1")).tables["table"]
    assert (line["lr"], line["λ"], line["Tuning"]) == ("0.02 / 0.04", "2", "nothing tuned")


def test_hierarchical_study_writes_table2_and_figures():
    variants = "variants=[simultaneous,final_only,hidden_only]"
    records = run_tiny_study(
        *PINNED, "model=mlp", "seeds=[0,1]", "epochs=12", "batch_size=32", variants
    )
    Report(records).write(Path("r"))
    table = pd.read_csv("r/table2.csv").set_index(["variant", "target", "split"])
    hidden = {
        variant: np.mean(
            [r.measured.test_acc["dense1:shape"] for r in records if r.variant == variant]
        )
        for variant in ("simultaneous", "final_only")
    }
    line = table.loc["simultaneous", "hidden", "test"]
    assert len(table) == 12
    assert set(table["tuning"]) == {"none"}
    assert all("nothing tuned" in Path(f"r/table2.{s}").read_text("utf-8") for s in ("md", "tex"))
    assert line["mean"] == pytest.approx(hidden["simultaneous"])
    assert line["difference"] == pytest.approx(hidden["simultaneous"] - hidden["final_only"])
    names = "loss_final loss_hidden loss_closing box_final box_hidden gdv gdv_coarse"
    assert all(Path(f"r/{name}_digits.pdf").exists() for name in names.split())
    assert pd.read_csv("r/runs.csv")["hidden_test_acc"].notna().all()


@pytest.mark.filterwarnings("error::UserWarning")
def test_report_draws_confusion_matrix_for_100_classes():
    save_image_set("cifar100")
    results = run_tiny_study(
        *PINNED, "dataset=cifar100", "train_size=null", "test_size=null", "epochs=1"
    )
    Report(results).write(Path("r"))
    assert Path("r/confusion_cifar100.png").exists()
    assert "Confusion matrices" in Path("r/report.html").read_text("utf-8")


def test_figure_cache_requires_same_results_and_unmodified_files(monkeypatch):
    drawn_directories, draw = [], figures.draw_figures
    monkeypatch.setattr(
        figures, "draw_figures", lambda *a: drawn_directories.append(a[2].name) or draw(*a)
    )
    for directory, score in (("first", 50), ("same", 50), ("other", 60), ("after_an_edit", 60)):
        Report([make_result("baseline", 0, score)]).write(Path(directory), interim=True)
        if directory == "other":
            Path(directory, "gdv_cifar10.pdf").write_text("annotated")
    assert drawn_directories == ["first", "other", "after_an_edit"]
    assert Path("same/report.html").read_bytes() == Path("first/report.html").read_bytes()


@pytest.mark.filterwarnings("error")
def test_non_latin_name_gives_no_warning(caplog):
    Report([make_result("baseline", 0, dataset={"name": "写真"})]).write(Path("r"), interim=True)
    assert Path("r/gdv_写真.png").exists()
    assert "findfont" not in caplog.text


def test_figure_style_uses_only_installed_fallback_fonts(monkeypatch):
    monkeypatch.setattr(style, "FONT_FAMILIES", ("DejaVu Sans", "Not Installed", "STIXGeneral"))
    with style.use_figure_style():
        assert Figure().text(0, 0, "a").get_fontfamily() == [
            style.SMALL_FONT_FAMILY,
            "DejaVu Sans",
            "STIXGeneral",
        ]


@pytest.mark.parametrize(
    ("recipe", "suffixes"),
    [({"epochs": 5}, ["", ""]), ({"batch_size": 8}, [", batch_size=8", ", batch_size=4"])],
)
def test_row_label_adds_differences_that_protocol_does_not_explain(recipe, suffixes):
    report = Report(
        [
            make_result("baseline", 0, protocol="paper", recipe={"batch_size": 4} | recipe),
            make_result("baseline", 0, protocol="tuned", recipe={"batch_size": 4}),
        ]
    )
    settings = ["protocol=paper", "protocol=tuned"]
    assert report.frames["table"]["setting"].tolist() == settings
    assert [line["Model"] for line in report.tables["table"]] == [f"LeNet-5{s}" for s in suffixes]
    assert [row.title for row in report.rows] == [
        f"CIFAR-10, LeNet-5, {setting}{suffix}"
        for setting, suffix in zip(settings, suffixes, strict=True)
    ]


def test_closing_loss_legend_is_below_axes():
    result = make_result("hcl", 0)
    result.record.closing_history.extend(result.record.history)
    axes = Figure().add_subplot()
    panels.plot_loss_curve(axes, Report([result]).rows[0], closing=True)
    assert axes.get_legend().get_window_extent().y1 < axes.get_window_extent().y0
