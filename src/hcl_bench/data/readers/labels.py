"""Converting raw labels to class names and class indices."""

import numpy as np

from hcl_bench.data.samples import UNLABELED
from hcl_bench.errors import UserError, format_list


def normalize_labels(labels: np.ndarray, name: str = "labels") -> np.ndarray:
    """Return `labels` as int64 or strings. `name` identifies them in the error message."""
    labels = np.array(labels.tolist()) if labels.dtype == object else labels
    if is_numeric := labels.dtype.kind in "biuf":
        is_invalid = ~np.isfinite(labels) | (labels != np.trunc(labels))
    else:  # NumPy converts NaN among strings to "nan", and leaves None an object
        markers = ["nan", "None", "<NA>"] if labels.dtype == object else ["nan"]
        labels = np.char.decode(labels, "utf-8") if labels.dtype.kind == "S" else labels.astype(str)
        is_invalid = np.isin(labels, markers)
    if rows := format_list(np.flatnonzero(is_invalid), 10):
        raise UserError(
            f"{name} has None, NaN or fractional labels in rows {rows}: labels must be integers "
            "or strings, with -1 or the empty string for an unlabeled sample"
        )
    return labels.astype(np.int64) if is_numeric else labels


def encode_labels(
    labels: np.ndarray, class_names: list[str] | None = None
) -> tuple[list[str], np.ndarray]:
    """Return the class names and each sample's class index, which may be UNLABELED.

    `labels` are integers or strings. An integer label is an index into `class_names`, if given.
    """
    values = np.unique(labels)
    if values.tolist() == [-1, 0, 1] and class_names is None:
        raise UserError(
            "the labels are −1, 0 and 1, so −1 may be a class or mean no label: number three "
            "classes from 0, or remove the unlabeled samples"
        )
    values = values[1:] if has_unlabeled_marker(values) else values
    class_indices = np.where(np.isin(labels, values), np.searchsorted(values, labels), UNLABELED)
    if class_names is None or values.dtype.kind != "i":
        return [str(value) for value in values], class_indices
    if values[0] >= 0 and values[-1] < len(class_names):
        return [class_names[value] for value in values], class_indices
    if len(class_names) == len(values):  # such as labels from 1, or −1 and +1
        return class_names, class_indices
    raise UserError(f"got {len(class_names)} class_names for {len(values)} distinct labels")


def has_unlabeled_marker(values: np.ndarray) -> bool:
    """Return whether sorted `values` start with "", or with one negative beside two classes."""
    if values.dtype.kind != "i":
        return bool(len(values) and values[0] == "")
    return bool(len(values) > 2 and values[0] < 0 <= values[1])
