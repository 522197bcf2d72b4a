"""Verdicts for predictions that were produced outside a study."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import pandas as pd

from hcl_bench.errors import UserError, format_list
from hcl_bench.settings.constraints import PositiveFloat, PositiveInt, validate_value
from hcl_bench.statistics.paired_difference import compute_mean_and_std, estimate_paired_difference
from hcl_bench.statistics.verdicts import (
    MAX_DEFAULT_MARGIN,
    HypothesisTestResult,
    classify_differences,
)
from hcl_bench.training import metrics

Metric = Literal["accuracy", "balanced_accuracy", "macro_f1"]


def compare_predictions(
    predictions: Mapping[str, Any],
    labels: Any,
    *,
    groups: Any = None,
    reference: str | None = None,
    metric: Metric = "accuracy",
    margin: float = MAX_DEFAULT_MARGIN,
    look: int = 1,
) -> pd.DataFrame:
    """Return a study's table of differences and verdicts for test predictions, a row per variant.

    Each entry of `predictions` has the shape (seeds, samples) and holds classes as `labels` does.
    Rows with the same index are paired. `groups` gives each sample's subject. `reference`
    defaults to "baseline", else to the first variant. Increase `look` each time you add seeds.
    """
    validate_value("metric", metric, Metric)
    validate_value("margin", margin, PositiveFloat)
    validate_value("look", look, PositiveInt)
    if not isinstance(predictions, Mapping) or len(predictions) < 2:
        raise UserError("predictions must be a dict with two or more variants")
    if reference is None:
        reference = "baseline" if "baseline" in predictions else next(iter(predictions))
    validate_value("reference", reference, Literal[*predictions])
    true_classes, predicted = _encode_classes(labels, predictions)
    group_indices = None if groups is None else _encode_groups(groups, len(true_classes))

    names = [reference, *(name for name in predicted if name != reference)]
    scores = {
        n: [metrics.compute_score(metric, true_classes, p) for p in predicted[n]] for n in names
    }
    sample_scores = {
        name: np.array([metrics.compute_sample_scores(metric, true_classes, p) for p in rows])
        for name, rows in predicted.items()
    }
    chance_score = metrics.compute_majority_class_score(metric, true_classes)
    differences = [
        estimate_paired_difference(sample_scores[name] - sample_scores[reference], group_indices)
        for name in names[1:]
    ]
    unstable_flags = [min(scores[name] + scores[reference]) <= chance_score for name in names[1:]]
    test_results = classify_differences(differences, unstable_flags, margin, look)
    return pd.DataFrame(
        {"variant": name, "reference": reference, "seeds": len(scores[name])}
        | dict(zip(("mean", "std"), compute_mean_and_std(scores[name]), strict=True))
        | test_result.to_columns()
        for name, test_result in zip(names, [HypothesisTestResult(), *test_results], strict=True)
    )


def _to_array(key: str, values: Any) -> np.ndarray:
    if isinstance(values, list | tuple):
        values = [value.tolist() if hasattr(value, "tolist") else value for value in values]
    try:
        array = np.asarray(values.tolist() if hasattr(values, "tolist") else values)
    except ValueError as error:
        raise UserError(f"{key} has rows of different lengths") from error
    if pd.isna(array).any():
        raise UserError(f"{key} has missing values")
    return array


def _encode_classes(
    labels: Any, predictions: Mapping[str, Any]
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Validate the shapes, and convert `labels` and `predictions` to common class indices."""
    labels = _to_array("labels", labels)
    if labels.ndim != 1 or len(np.unique(labels)) < 2:
        raise UserError(
            f"labels has shape {labels.shape}, but must hold one of two or more classes per sample"
        )
    arrays = {name: _to_array(f"predictions[{name!r}]", p) for name, p in predictions.items()}
    for name, array in {"labels": labels, **arrays}.items():
        if array.dtype.kind == "f" and (array != array.round()).any():
            raise UserError(
                f"{name} has fractional values: pass classes, such as logits.argmax(-1)"
            )
    for name, array in arrays.items():
        if array.shape[1:] != labels.shape or not len(array):
            raise UserError(
                f"predictions[{name!r}] has shape {array.shape}, but must be (seeds, {len(labels)})"
            )
        if (array.dtype.kind == "U") != (labels.dtype.kind == "U") or not np.isin(
            array, labels
        ).any():
            raise UserError(f"predictions[{name!r}] has none of the classes in labels")
    if len({len(array) for array in arrays.values()}) > 1:
        counts = format_list(f"{name} has {len(array)}" for name, array in arrays.items())
        raise UserError(f"all variants need the same seeds, but {counts}")
    classes = np.unique(np.concatenate([labels, *(array.ravel() for array in arrays.values())]))
    return classes.searchsorted(labels), {n: classes.searchsorted(a) for n, a in arrays.items()}


def _encode_groups(groups: Any, sample_count: int) -> np.ndarray:
    groups = _to_array("groups", groups)
    if groups.shape != (sample_count,):
        raise UserError(f"groups has shape {groups.shape}, but must be ({sample_count},)")
    group_ids, indices = np.unique(groups, return_inverse=True)
    if len(group_ids) < 2:
        raise UserError("groups has one value, but an interval needs two or more groups")
    return indices
