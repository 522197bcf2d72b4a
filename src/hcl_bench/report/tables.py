"""Display tables, built from the CSV data frames. Every field is plain text."""

from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from hcl_bench.report.names import (
    METRIC_NAMES,
    format_qualifier,
    format_tunings,
    format_verdict,
    get_dataset_name,
    get_model_name,
    get_variant_name,
)
from hcl_bench.report.rows import Row
from hcl_bench.settings.points import SYMBOLS

ROW_KEYS = ["dataset", "model", "setting"]
MIN_RANKED_VARIANTS = 4  # for a row to get a ranking
Table = list[dict[str, str]]
Entry = dict[Any, Any]  # a line of a CSV file


def build_comparison_table(frame: pd.DataFrame, rows: Sequence[Row]) -> Table:
    """Return a line for each variant beside its reference. `frame` is table.csv for `rows`."""
    table = []
    for reference, *variants in _iterate_rows(frame):
        for variant in variants or [reference]:
            pair = [reference, variant] if variants else [reference]
            has_reference = bool(variants) or reference["variant"] == "baseline"
            has_variant = bool(variants) or not has_reference
            table.append(
                _format_row_labels(variant, rows)
                | {
                    "Tuning": _format_tuning(*pair),
                    "Reference": get_variant_name(reference["variant"]) * has_reference,
                    "Variant": get_variant_name(variant["variant"]) * has_variant,
                    "Baseline": _format_score(reference) * has_reference,
                    "With heads": _format_score(variant) * has_variant,
                    "Difference [95% CI]": _format_difference(variant),
                    "Verdict": _format_verdict(variant, reference),
                    "Paper": " → ".join(
                        filter(None, (_format_field(e["paper"], ".1f") for e in pair))
                    ),
                    **{
                        SYMBOLS.get(name, name): _format_pair(pair, name)
                        for name in _list_axis_columns(frame)
                    },
                    "Trials": _format_pair(pair, "trials")
                    if any(e["trials"] for e in pair)
                    else "",
                    "Seeds": " / ".join(
                        dict.fromkeys(_format_field(e["seeds"], "g") for e in pair)
                    ),
                    "Epochs": _format_field(variant["epochs"], "g"),
                    "Budget": _format_field(variant["budget"]),
                    "Device": _format_field(variant["device"]),
                }
            )
    if all(line["Reference"] in ("", "Baseline") for line in table):
        table = drop_columns(table, ["Reference"])
    if table and frame["ci_low"].isna().all():
        table = [{k.removesuffix(" [95% CI]"): v for k, v in line.items()} for line in table]
    return _drop_empty_columns(table)


def build_ranking_table(frame: pd.DataFrame, rows: Sequence[Row]) -> Table:
    """Return the variants by descending score, for rows with at least MIN_RANKED_VARIANTS."""
    table = []
    for row in (row for row in _iterate_rows(frame) if len(row) >= MIN_RANKED_VARIANTS):
        reference = row[0]
        baseline = next((entry for entry in row if entry["variant"] == "baseline"), reference)
        ranked = [e for e in row if pd.notna(e["mean"]) and not e["is_unstable"]]
        ranked.sort(key=lambda entry: -entry["mean"])
        for index, entry in enumerate(ranked + [e for e in row if not any(e is r for r in ranked)]):
            chosen = {
                SYMBOLS.get(name, name): _format_field(entry[name], "g")
                for name in _list_axis_columns(frame)
            }
            table.append(
                _format_row_labels(entry, rows)
                | {
                    "Rank": str(index + 1) if index < len(ranked) else "",
                    "Variant": get_variant_name(entry["variant"])
                    + " (control)" * entry["is_control"],
                    "Test": _format_score(entry),
                    "Difference [95% CI]": "reference"
                    if entry is reference
                    else _format_difference(entry),
                    "Verdict": _format_verdict(entry, reference),
                    "Tuning": _format_tuning(entry),
                    "Trials": _format_field(entry["trials"], "g"),
                    "Extra parameters": _format_field(entry["extra_parameters"], ",.0f"),
                    "Training time": _format_ratio(
                        entry["train_seconds"], baseline["train_seconds"]
                    ),
                    "Training FLOPs": _format_field(entry["train_flops"], ".2e"),
                    "Chosen": " ".join(f"{name}={text}" for name, text in chosen.items() if text),
                }
            )
    return _drop_empty_columns(table)


def build_hierarchy_table(frame: pd.DataFrame, rows: Sequence[Row]) -> Table:
    """Return a line for each target and variant. `frame` is table2.csv for `rows`."""
    table = []
    keys = [*ROW_KEYS, "target", "variant"]
    for _, cell in frame.fillna({"setting": ""}).groupby(keys, sort=False):
        train, test = cell.to_dict("records")
        if is_reference := test["variant"] == test["reference"]:  # the first of each target
            reference = test
        names = _format_row_labels(test, rows)
        table.append(
            {
                "Data": f"{names['Data']}, {names['Model']}",
                "Protocol": names["Protocol"],
                "Metric": names["Metric"],
                "Target": test["target"],
                "Variant": get_variant_name(test["variant"]),
                "Train": _format_mean_std(train["mean"], train["std"]),
                "Test": _format_score(test),
                "Test difference [95% CI]": "reference"
                if is_reference
                else _format_difference(test),
                "Verdict": _format_verdict(test, reference),
                "Tuning": _format_tuning(test),
                "Paper, train": _format_mean_std(train["paper"], train["paper_std"]),
                "Paper, test": _format_mean_std(test["paper"], test["paper_std"]),
                "lr": _format_field(test["lr"], "g"),
                "Seeds": _format_field(test["seeds"], "g"),
            }
        )
    return _drop_empty_columns(table)


def build_compact_table(frame: pd.DataFrame, rows: Sequence[Row]) -> Table:
    """Return a line for each variant, including the reference. `frame` is table.csv for `rows`."""
    table = [
        _format_row_labels(entry, rows)
        | {
            "Variant": get_variant_name(entry["variant"]),
            "Test": _format_score(entry),
            "Difference [95% CI]": _format_difference(entry),
            "Verdict": _format_verdict(entry, row[0]),
            "Paper": _format_field(entry["paper"], ".1f"),
            "Tuning": _format_tuning(entry),
            "Seeds": _format_field(entry["seeds"], "g"),
        }
        for row in _iterate_rows(frame)
        for entry in row
    ]
    return _drop_empty_columns(table)


def drop_columns(table: Table, columns: list[str]) -> Table:
    return [{name: text for name, text in line.items() if name not in columns} for line in table]


def _iterate_rows(frame: pd.DataFrame) -> Iterator[list[Entry]]:
    for _, row in frame.fillna({"setting": ""}).groupby(ROW_KEYS, sort=False):
        yield row.to_dict("records")


def _list_axis_columns(frame: pd.DataFrame) -> list[str]:
    """Return the names of the searched settings, most of which are the last columns of `frame`."""
    names = list(frame)
    return ["lr", "lam", *names[names.index("train_seconds") + 1 :]]


def _format_row_labels(entry: Entry, rows: Sequence[Row]) -> dict[str, str]:
    row_key = tuple(entry[column] for column in ROW_KEYS)
    qualifiers = next(
        (row.qualifiers for row in rows if (row.dataset, row.model, row.setting) == row_key),
        {"setting": entry["setting"]},  # a row of the paper's table that has no result
    )
    # The protocol and the metric have their own columns.
    details = [text for key, text in qualifiers.items() if key not in ("protocol", "metric")]
    metric = _format_field(entry["metric"])
    return {
        "Data": get_dataset_name(str(entry["dataset"])),
        "Model": ", ".join(filter(None, (get_model_name(str(entry["model"])), *details))),
        "Other settings": _format_field(entry.get("other_settings")),
        "Protocol": _format_field(entry["protocol"]),
        "Metric": "" if metric == "accuracy" else METRIC_NAMES.get(metric, ""),
    }


def _drop_empty_columns(table: Table) -> Table:
    empty_columns = [
        name for line in table[:1] for name in line if not any(other[name] for other in table)
    ]
    return drop_columns(table, empty_columns)


def _format_pair(pair: list[Entry], name: str) -> str:
    return " / ".join(filter(None, (_format_field(entry[name], "g") for entry in pair)))


def _format_score(entry: Entry) -> str:
    return _format_mean_std(entry["mean"], entry["std"]) or entry.get("status", "no usable run")


def _format_verdict(entry: Entry, reference: Entry) -> str:
    return format_verdict(
        _format_field(entry["verdict"]),
        entry["is_partial"] is True,
        format_qualifier(entry["tuning"], reference["tuning"]),
        entry.get("survives_table"),
    )


def _format_tuning(*entries: Entry) -> str:
    return format_tunings(*(entry["tuning"] for entry in entries if pd.notna(entry["tuning"])))


def _format_ratio(value: Any, baseline: Any) -> str:
    return f"{value / baseline:.2f}×" if pd.notna(value) and pd.notna(baseline) and baseline else ""


def _format_mean_std(mean: Any, std: Any) -> str:
    return " ± ".join(filter(None, (_format_field(mean, ".2f"), _format_field(std, ".2f"))))


def _format_difference(entry: Entry) -> str:
    mean = _format_field(entry["difference"], "+z.2f")
    # A bound that rounds to zero keeps its sign, because the verdict depends on it.
    low, high = (_format_field(entry[key], "+.2f") for key in ("ci_low", "ci_high"))
    return f"{mean} [{low}, {high}]" if low else mean


def _format_field(value: Any, number_format: str = "") -> str:
    if pd.isna(value):
        return ""
    return value if isinstance(value, str) else format(value, number_format)
