"""One data frame for each CSV file of a report."""

from collections.abc import Iterator, Sequence
from itertools import product
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd

from hcl_bench.evaluation.measurement import Measurement
from hcl_bench.report.conclusions import build_conclusions, correct_across_table
from hcl_bench.report.paper_results import TABLE1, TABLE2, TABLE2_ROW
from hcl_bench.report.rows import Cell, Row, get_unsplit_rows
from hcl_bench.settings.points import Point, format_value
from hcl_bench.statistics.paired_difference import (
    Difference,
    compute_mean_and_std,
    estimate_paired_difference,
)
from hcl_bench.statistics.verdicts import HypothesisTestResult, find_unstable_runs

KEY_COLUMNS = ["dataset", "model", "variant"]


def build_runs_frame(rows: Sequence[Row]) -> pd.DataFrame:
    rows = get_unsplit_rows(rows)
    entries = [
        _get_point_columns(result.trial.point)
        | get_key_columns(row, cell)
        | {
            "seed": result.run.seed,
            "stage": result.trial.stage,
            "status": result.record.status,
            "epochs": len(result.record.history + result.record.closing_history),
            "val_acc": result.record.val_acc,
            "test_acc": result.get_accuracy(),
            "run": result.run.id,
            "hidden_test_acc": result.get_accuracy(coarse=True),
            "budget": row.conditions.budget,
            "protocol": row.conditions.protocol,
            "metric": row.conditions.metric,
            "val_score": score.percent if (score := result.record.validation_score) else None,
            "test_score": result.get_score(),
        }
        for row in rows
        for cell in row.cells
        for result in cell.results
    ]
    columns = [*KEY_COLUMNS, *"lr lam seed stage status epochs val_acc test_acc run".split()]
    columns += ["hidden_test_acc"] * any(cell.branch_level for row in rows for cell in row.cells)
    columns += ["budget", "setting", "protocol"]
    if any(row.conditions.metric != "accuracy" for row in rows):
        columns += ["metric", "val_score", "test_score"]
    return pd.DataFrame(entries, columns=_append_axis_columns(columns, rows))


def build_choices_frame(rows: Sequence[Row]) -> pd.DataFrame:
    """Return choices.csv: the point that each per-seed search chose, and its trial count."""
    return pd.DataFrame(
        get_key_columns(row, cell)
        | {"seed": search.results[0].trial.seed, "trials": search.trial_count}
        | _get_point_columns(search.choice)
        for row in get_unsplit_rows(rows)
        for cell in row.cells
        for search in cell.searches
        if cell.is_per_seed and search.choice is not None
    )


def build_layers_frame(rows: Sequence[Row]) -> pd.DataFrame:
    """Return gdv.csv: GDV, dead unit fraction, probe accuracy and head accuracy by layer."""
    entries = [
        keys | vars(metrics) | {"head_acc": measured.test_acc.get(metrics.layer)}
        for keys, measured in _iterate_measurements(rows)
        for metrics in measured.layers
    ]
    value_columns = ["gdv", "dead_share", "probe_acc", "head_acc"]
    return pd.DataFrame(
        entries, columns=[*KEY_COLUMNS, "seed", "layer", *value_columns, "setting", "run"]
    )


def compute_layer_differences(row: Row, cell: Cell, quantity: str) -> dict[str, Difference]:
    """Return `quantity` (gdv or probe_acc) minus the reference's, by layer and paired by seed."""
    reference_layers = {r.run.seed: r.measured.layers for r in row.cells[0].reported}
    differences: dict[str, list[list[float]]] = {}
    for result in cell.reported:
        pairs = zip(result.measured.layers, reference_layers.get(result.run.seed, []), strict=False)
        for metrics, reference in pairs:
            if metrics.layer != "input" and getattr(metrics, quantity) is not None:
                difference = getattr(metrics, quantity) - getattr(reference, quantity)
                differences.setdefault(metrics.layer, []).append([difference])
    return {
        layer: estimate_paired_difference(np.array(values)) for layer, values in differences.items()
    }


def build_layer_differences_frame(rows: Sequence[Row]) -> pd.DataFrame:
    return pd.DataFrame(
        get_key_columns(row, cell)
        | {"reference": row.cells[0].label, "quantity": quantity, "layer": layer}
        | {"seeds": difference.pairs, "difference": difference.mean}
        | _get_interval_columns(difference.compute_interval() if difference.pairs > 1 else None)
        for row in rows
        for cell in row.cells[1:]
        for quantity in ("gdv", "probe_acc")
        for layer, difference in compute_layer_differences(row, cell, quantity).items()
    )


def count_confusions(cell: Cell) -> pd.Series:
    """Return the mean count over seeds of each (true, predicted) class pair that occurs."""
    pairs = np.hstack([result.get_classes() for result in cell.reported if result.has_predictions])
    seeds = sum(result.has_predictions for result in cell.reported)
    return pd.DataFrame(pairs.T).value_counts().sort_index() / seeds


def build_confusion_frame(rows: Sequence[Row]) -> pd.DataFrame:
    return pd.DataFrame(
        get_key_columns(row, cell)
        | {"true": names[true], "predicted": names[predicted], "count": count}
        for row in rows
        for cell in row.cells
        if (names := cell.class_names)
        for (true, predicted), count in count_confusions(cell).items()
    )


def build_coarse_gdv_frame(rows: Sequence[Row]) -> pd.DataFrame:
    entries = [
        keys | {"layer": metrics.layer, "level": level, "gdv": gdv}
        for keys, measured in _iterate_measurements(rows)
        for metrics in measured.layers
        for level, gdv in metrics.coarse_gdv.items()
    ]
    return pd.DataFrame(
        entries, columns=[*KEY_COLUMNS, "seed", "layer", "level", "gdv", "setting", "run"]
    )


def build_heads_frame(rows: Sequence[Row]) -> pd.DataFrame:
    entries = [
        keys | {"head": head, "train_acc": measured.train_acc[head], "test_acc": accuracy}
        for keys, measured in _iterate_measurements(rows)
        for head, accuracy in measured.test_acc.items()
    ]
    columns = [*KEY_COLUMNS, "seed", "head", "train_acc", "test_acc", "setting", "run"]
    return pd.DataFrame(entries, columns=columns)


def build_early_exit_frame(rows: Sequence[Row]) -> pd.DataFrame:
    entries = [
        keys | vars(point) | {"backbone_multiply_adds": measured.multiply_adds}
        for keys, measured in _iterate_measurements(rows)
        for point in measured.early_exit
    ]
    value_columns = [
        "tolerance",
        "threshold",
        "test_acc",
        "multiply_adds",
        "backbone_multiply_adds",
        "latency_ms",
        "backbone_latency_ms",
    ]
    return pd.DataFrame(entries, columns=[*KEY_COLUMNS, "seed", *value_columns, "setting", "run"])


def build_comparison_frame(rows: Sequence[Row], whole_table1: bool) -> pd.DataFrame:
    """Return table.csv, with one entry for each variant of each row."""
    significance, searched = (
        correct_across_table(build_conclusions(rows)),
        _list_searched_settings(rows),
    )
    entries: list[dict[str, Any]] = [
        get_key_columns(row, cell)
        | _get_point_columns(_get_fixed_settings(row, cell, searched))
        | _get_point_columns(cell.point)
        | _get_score_columns(cell.get_scores())
        | get_verdict_columns(test_result)
        | _get_cost_columns(cell)
        | {
            "status": cell.status,
            "reference": row.cells[0].label,
            "paper": row.get_paper_score(cell),
            "protocol": row.conditions.protocol,
            "metric": row.conditions.metric,
            "is_control": cell.is_control,
            "is_unstable": bool(find_unstable_runs(cell.final_results)),
            "survives_table": significance.get(id(cell)),
            "budget": row.conditions.budget,
            "epochs": cell.final_results[0].run.recipe.epochs if cell.final_results else None,
            "precision": row.conditions.precision,
            "device": row.device,
            "tuning": cell.tuning,
            "other_settings": ", ".join(row.other_settings.values()),
        }
        for row in rows
        for cell, test_result in zip(row.cells, row.test_results, strict=True)
    ]
    if whole_table1:
        entries += _iterate_missing_rows({row.conditions.paper_row for row in rows})
        order = {row: index for index, row in enumerate(TABLE1)}
        entries.sort(
            key=lambda entry: order.get(
                (entry["dataset"], entry["model"], "augmented" in entry["setting"]), len(order)
            )
        )
    columns = [
        *("dataset", "model", "setting", "variant", "status", "lr", "lam", "seeds", "mean", "std"),
        *("reference", "difference", "ci_low", "ci_high", "verdict", "paper"),
        *("budget", "epochs", "device", "precision", "protocol", "metric"),
        *("margin", "p_value", "survives_table", "seeds_needed", "is_control", "is_unstable"),
        *("tuning", "look", "is_partial", "other_settings"),
        *("trials", "extra_parameters", "train_flops", "train_seconds"),
    ]
    return pd.DataFrame(entries, columns=_append_axis_columns(columns, rows)).astype(
        dict.fromkeys(("seeds", "epochs", "seeds_needed", "look", "extra_parameters"), "Int64")
    )


def build_hierarchy_frame(rows: Sequence[Row]) -> pd.DataFrame:
    """Return table2.csv (Tushar's Table 2): hidden and final accuracy on both splits."""
    entries = []
    for row in rows:
        branched_cells = [cell for cell in row.cells if cell.branch_level]
        paper_scores = TABLE2 if row.conditions.paper_row == TABLE2_ROW else {}
        for target, cells in (
            ("hidden", branched_cells),
            ("final", row.cells if branched_cells else []),
        ):
            coarse = target == "hidden"
            compared = zip(cells, row.compare_cells(cells, coarse) if cells else [], strict=True)
            for (cell, test_result), split in product(compared, ("train", "test")):
                paper = paper_scores.get((cell.variant, target, split), (None, None))
                entries.append(
                    get_key_columns(row, cell)
                    | {"target": target, "split": split}
                    | {"lr": None, "lam": None}
                    | _get_point_columns(_get_fixed_settings(row, cell, []))
                    | _get_point_columns(cell.point)
                    | _get_score_columns(cell.get_scores(split, coarse))
                    | {"reference": cells[0].label}
                    | get_verdict_columns(
                        test_result if split == "test" else HypothesisTestResult()
                    )
                    | dict(zip(("paper", "paper_std"), paper, strict=True))
                    | {"protocol": row.conditions.protocol, "metric": row.conditions.metric}
                    | {"tuning": cell.tuning}
                )
    return pd.DataFrame(entries)


def _iterate_missing_rows(present_rows: set[Any]) -> Iterator[dict[str, Any]]:
    for (dataset, model, augmented), accuracies in TABLE1.items():
        if (dataset, model, augmented) not in present_rows:
            keys = {"dataset": dataset, "model": model, "setting": "augmented" * augmented}
            for variant, paper in zip(("baseline", "hcl"), accuracies, strict=True):
                yield keys | {
                    "variant": variant,
                    "status": "no result",
                    "paper": paper,
                    "trials": 0,
                }


def _iterate_measurements(rows: Sequence[Row]) -> Iterator[tuple[dict[str, Any], Measurement]]:
    for row in get_unsplit_rows(rows):
        for cell in row.cells:
            for result in cell.reported:
                run = {"seed": result.run.seed, "run": result.run.id}
                yield get_key_columns(row, cell) | run, result.measured


def get_key_columns(row: Row, cell: Cell) -> dict[str, Any]:
    return {
        "dataset": row.dataset,
        "model": row.model,
        "setting": row.setting,
        "variant": cell.label,
    }


def _list_searched_settings(rows: Sequence[Row]) -> list[str]:
    return list(
        dict.fromkeys(name for row in rows for cell in row.cells for name in cell.searched_values)
    )


def _append_axis_columns(columns: list[str], rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys([*columns, *_list_searched_settings(rows)]))


def _get_fixed_settings(row: Row, cell: Cell, searched: Sequence[str]) -> Point:
    """Return the values of the settings with a column that `cell` did not search.

    These are the variant's own overrides, and the recipe settings that only other rows searched.
    """
    recipe = vars(cell.final_results[0].run.recipe) if cell.final_results else {}
    names = set(searched) - set(_list_searched_settings([row]))
    overrides = cell.results[0].variant_record.definition
    return Point(
        {name: value for name, value in recipe.items() if name in names}
        | {name: value for name, value in overrides.items() if name in ("lr", "lam", *searched)}
    )


def _get_point_columns(point: Point | None) -> dict[str, Any]:
    return {
        name: value if type(value) is float else format_value(value)
        for name, value in (point or {}).items()
    }


def _get_score_columns(scores: list[float]) -> dict[str, Any]:
    mean, std = compute_mean_and_std(scores)
    return {"seeds": len(scores), "mean": mean, "std": std}


def get_verdict_columns(test_result: HypothesisTestResult) -> dict[str, Any]:
    return test_result.to_columns() | {
        "look": test_result.look if test_result.interval else None,
        "is_partial": test_result.is_partial,
    }


def _get_interval_columns(interval: tuple[float, float] | None) -> dict[str, Any]:
    return dict(zip(("ci_low", "ci_high"), interval or (None, None), strict=True))


def _get_cost_columns(cell: Cell) -> dict[str, Any]:
    provenances = [result.record.provenance for result in cell.reported]
    seconds = [p.seconds["training"] for p in provenances if not p.is_interleaved]
    return {
        "trials": cell.trial_count,
        "extra_parameters": cell.reported[0].measured.head_parameters if provenances else None,
        "train_seconds": fmean(seconds) if seconds else None,
        "train_flops": _compute_training_flops(cell),
    }


def _compute_training_flops(cell: Cell) -> float | None:
    """Return the mean FLOPs of a reported run, or None for a study stored before format 3."""
    flops = [
        sample_flops * result.study.conditions.dataset.train_size * len(result.record.history)
        for result in cell.reported
        if (sample_flops := result.variant_record.sample_flops)
    ]
    return fmean(flops) if flops else None
