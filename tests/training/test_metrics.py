import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import accuracy_score, balanced_accuracy_score, f1_score

from hcl_bench.training.metrics import compute_sample_scores, compute_score

SKLEARN_METRICS = {
    "accuracy": accuracy_score,
    "balanced_accuracy": balanced_accuracy_score,
    "macro_f1": lambda *classes: f1_score(*classes, average="macro"),
}


@pytest.mark.parametrize("metric", SKLEARN_METRICS)
def test_metric_matches_sklearn_and_its_error_matches_bootstrap(metric):
    rng = np.random.default_rng(0)
    labels = rng.choice(4, 600, p=[0.7, 0.15, 0.1, 0.05])
    first, second = np.where(rng.random((2, 600)) < 0.7, labels, rng.choice(4, (2, 600)))
    assert compute_score(metric, labels, first) == pytest.approx(
        100 * SKLEARN_METRICS[metric](labels, first)
    )

    differences = compute_sample_scores(metric, labels, first) - compute_sample_scores(
        metric, labels, second
    )
    bootstrap_differences = [
        compute_score(metric, labels[indices], first[indices])
        - compute_score(metric, labels[indices], second[indices])
        for indices in rng.integers(600, size=(3000, 600))
    ]
    assert differences.mean() == pytest.approx(
        compute_score(metric, labels, first) - compute_score(metric, labels, second)
    )
    assert stats.sem(differences) == pytest.approx(np.std(bootstrap_differences), rel=0.06)
