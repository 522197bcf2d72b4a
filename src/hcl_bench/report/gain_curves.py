"""Gain curves: a variant's difference from its reference against a swept numeric setting."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from hcl_bench.report.conclusions import Conclusion
from hcl_bench.report.frames import get_key_columns, get_verdict_columns
from hcl_bench.report.names import get_dataset_name, get_model_name
from hcl_bench.report.rows import Row


@dataclass(frozen=True)
class GainCurve:
    """One variant's comparisons in the rows whose labels differ only in `setting`."""

    setting: str
    label: tuple[str, ...]  # the parts of the rows' titles without `setting`
    points: dict[float, Conclusion]  # by ascending value of `setting`

    @property
    def followers(self) -> list[str]:
        """The names of the other settings that change along the curve."""
        differences = [conclusion.row.other_settings for conclusion in self.points.values()]
        return [key for key in differences[0] if len({d.get(key) for d in differences}) > 1]

    @property
    def first(self) -> Conclusion:
        return next(iter(self.points.values()))


def find_gain_curves(conclusions: Sequence[Conclusion]) -> list[GainCurve]:
    """Return the curves of two or more points. Each row uses its setting with the most values."""
    values_by_key = defaultdict(set)
    for conclusion in conclusions:
        for key, value in _get_swept_numbers(conclusion.row).items():
            values_by_key[key].add(value)

    curves: dict[tuple[Any, ...], dict[float, Conclusion]] = defaultdict(dict)
    for conclusion in conclusions:
        row = conclusion.row
        if numbers := _get_swept_numbers(row):
            key = max(numbers, key=lambda key: len(values_by_key[key]))
            qualifiers = (text for k, text in row.qualifiers.items() if k not in (key, "seeds"))
            label = (get_dataset_name(row.dataset), get_model_name(row.model), *qualifiers)
            curves[key, label, conclusion.cell.label, row.cells[0].label][numbers[key]] = conclusion
    return [
        GainCurve(
            "dataset.image_size" if key == "dataset.input_shape" else key,
            label,
            dict(sorted(points.items())),
        )
        for (key, label, *_), points in curves.items()
        if len(points) > 1
    ]


def build_gain_curve_frame(conclusions: Sequence[Conclusion]) -> pd.DataFrame:
    """Return gain_curve.csv, with an entry for each point of each curve."""
    return pd.DataFrame(
        get_key_columns(point.row, point.cell)
        | {"reference": point.row.cells[0].label, "line": ", ".join(curve.label)}
        | {"condition": curve.setting, "value": value}
        | {"followers": ", ".join(point.row.other_settings[key] for key in curve.followers)}
        | {"seeds": len(point.cell.reported), "metric": point.row.conditions.metric}
        | get_verdict_columns(point.test_result)
        | {"tuning": point.cell.tuning, "reference_tuning": point.row.cells[0].tuning}
        for curve in find_gain_curves(conclusions)
        for value, point in curve.points.items()
    )


def _get_swept_numbers(row: Row) -> dict[str, float]:
    """Return the numeric settings that distinguish `row`. An image shape counts as its side."""
    values = {key: row.settings.get(key) for key in row.swept_keys}
    if len(shape := values.get("dataset.input_shape") or []) == 3:
        values["dataset.input_shape"] = shape[-1]
    return {
        k: v for k, v in values.items() if isinstance(v, int | float) and not isinstance(v, bool)
    }
