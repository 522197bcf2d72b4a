"""Classification metrics in percent: accuracy, balanced accuracy and macro-F1."""

import numpy as np


def compute_score(metric: str, labels: np.ndarray, predicted: np.ndarray) -> float:
    """Return `metric` of the `predicted` classes, in percent."""
    if metric == "accuracy":
        return 100 * int((labels == predicted).sum()) / len(labels)
    numerators, denominators = _compute_class_ratios(metric, labels, predicted)
    return float(100 * (numerators[denominators > 0] / denominators[denominators > 0]).mean())


def compute_sample_scores(metric: str, labels: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """Return the jackknife pseudo-values of `metric`, with shape (N,).

    Their mean is the score and their standard error is its sampling error. For accuracy they are
    100 for a correct prediction and 0 otherwise.
    """
    is_correct = labels == predicted
    if metric == "accuracy":
        return 100.0 * is_correct
    numerators, denominators = _compute_class_ratios(metric, labels, predicted)

    def compute_leave_one_out_deltas(
        classes: np.ndarray, sample_numerators: np.ndarray, sample_denominators: np.ndarray
    ) -> np.ndarray:
        """Return the decrease in each class's ratio when one sample's contribution is removed."""
        ratio = numerators[classes] / denominators[classes]
        remaining_denominators = np.maximum(denominators[classes] - sample_denominators, 1)
        return (sample_numerators - sample_denominators * ratio) / remaining_denominators

    if metric == "balanced_accuracy":
        deltas = compute_leave_one_out_deltas(labels, is_correct, np.ones_like(labels))
    else:  # F1 counts a correct prediction twice in its class, and an error once in two classes
        contributions = 2 * is_correct, 1 + is_correct
        deltas = compute_leave_one_out_deltas(labels, *contributions)
        deltas += compute_leave_one_out_deltas(predicted, *contributions) * ~is_correct
    scale = 100 * (len(labels) - 1) / np.count_nonzero(denominators)
    return compute_score(metric, labels, predicted) + scale * (deltas - deltas.mean())


def compute_majority_class_score(metric: str, labels: np.ndarray) -> float:
    """Return `metric` of a classifier that always predicts the most frequent class."""
    return compute_score(metric, labels, np.full_like(labels, np.bincount(labels).argmax()))


def _compute_class_ratios(
    metric: str, labels: np.ndarray, predicted: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the numerator and the denominator of each class's recall or F1."""
    class_count = max(labels.max(), predicted.max()) + 1
    true_positives, label_counts, prediction_counts = (
        np.bincount(classes, minlength=class_count)
        for classes in (labels[labels == predicted], labels, predicted)
    )
    if metric == "balanced_accuracy":
        return true_positives, label_counts
    return 2 * true_positives, label_counts + prediction_counts
