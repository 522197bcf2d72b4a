"""Paired differences, with confidence intervals over both seeds and test samples."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean, stdev

import numpy as np
from scipy.special import chdtri, stdtr, stdtrit

SIGNIFICANCE = 0.05
MAX_SEEDS = 100  # the largest seed count that a report recommends


def get_significance(look: int) -> float:
    """Return the significance level of the `look`-th test of a comparison that gains seeds.

    The levels are 5%, 0.5%, 0.25% and so on, which sum to 6% over any number of looks.
    """
    return SIGNIFICANCE if look == 1 else 0.02 / 2**look


def compute_mean_and_std(values: Sequence[float]) -> tuple[float | None, float | None]:
    """Return the mean and the sample standard deviation, or None where `values` has too few."""
    return fmean(values) if values else None, stdev(values) if len(values) > 1 else None


@dataclass(frozen=True)
class Difference:
    """A mean paired difference and its variance components. An interval requires `pairs` >= 2."""

    pairs: int  # seeds that both variants have
    mean: float
    seed_variance: float = 0.0  # of one seed's difference
    sample_variance: float = 0.0  # of the mean, from the test set; more seeds do not reduce it
    sample_term: float = 0.0  # the test samples' term in Satterthwaite's denominator
    resolution: float = 0.0  # one test sample in percentage points; the minimum standard error

    @property
    def standard_error(self) -> float:
        return max(math.sqrt(self._variance), self.resolution)

    @property
    def degrees_of_freedom(self) -> float:
        """Satterthwaite's approximation, with the seed variance at its 75% upper confidence bound.

        Few seeds often underestimate that variance, which would inflate the degrees of freedom:
        with three seeds, the false positive rate would reach 8%.
        """
        seed_dof = self.pairs - 1
        seed_bound = self.seed_variance / self.pairs * seed_dof / float(chdtri(seed_dof, 0.75))
        denominator = seed_bound**2 / seed_dof + self.sample_term
        numerator = (seed_bound + self.sample_variance) ** 2
        return max(numerator / denominator if denominator else 0, seed_dof)

    def compute_interval(self, level: float = 1 - SIGNIFICANCE) -> tuple[float, float]:
        """Return the two-sided t interval of the mean at confidence `level`."""
        t_quantile = float(stdtrit(self.degrees_of_freedom, (1 + level) / 2))
        half_width = t_quantile * self.standard_error
        return self.mean - half_width, self.mean + half_width

    @property
    def p_value(self) -> float:
        if self.standard_error < 1e-9:  # the t test is undefined, so use the sign test
            return 2.0 ** (1 - self.pairs) if abs(self.mean) > 1e-9 else 1.0
        return float(2 * stdtr(self.degrees_of_freedom, -abs(self.mean) / self.standard_error))

    def is_within(self, margin: float, significance: float = SIGNIFICANCE) -> bool:
        """Return True if two one-sided tests at `significance` place the mean within ±`margin`."""
        return max(map(abs, self.compute_interval(1 - 2 * significance))) < margin

    def estimate_required_seeds(
        self, margin: float, comparison_count: int = 1, significance: float = SIGNIFICANCE
    ) -> int | None:
        """Return the smallest seed count that decides the verdict, or None above `MAX_SEEDS`.

        Assumes that the mean and the variances stay constant.
        """
        for seed_count in range(self.pairs + 1, MAX_SEEDS + 1):
            projected = replace(self, pairs=seed_count)
            is_significant = projected.p_value * comparison_count < significance
            if is_significant or projected.is_within(margin, significance):
                return seed_count
        return None

    @property
    def _variance(self) -> float:
        return self.seed_variance / self.pairs + self.sample_variance


def estimate_paired_difference(
    differences: np.ndarray, groups: np.ndarray | None = None
) -> Difference:
    """Estimate the mean of `differences` (seeds, samples) by a two-way random-effects ANOVA.

    With one column, this reduces to the paired t interval over seeds. If `groups` gives each
    sample's group index, the groups are the sampling units.
    """
    resolution = 100 / differences.shape[1]
    if groups is not None:
        differences = _aggregate_groups(differences, groups)
    seed_count, sample_count = differences.shape
    mean, seed_means = float(differences.mean()), differences.mean(axis=1)
    if seed_count == 1:
        return Difference(1, mean)
    seed_estimate = Difference(seed_count, mean, float(seed_means.var(ddof=1)))
    if sample_count == 1:
        return seed_estimate
    sample_means = differences.mean(axis=0)
    residuals = differences - seed_means[:, None] - sample_means + mean
    residual_dof = (seed_count - 1) * (sample_count - 1)
    # ANOVA mean squares, divided by seed_count × sample_count.
    sample_ms = float(sample_means.var(ddof=1)) / sample_count
    residual_ms = float(np.square(residuals).mean()) / residual_dof
    sample_term = sample_ms**2 / (sample_count - 1) + residual_ms**2 / residual_dof
    return replace(
        seed_estimate,
        sample_variance=max(0.0, sample_ms - residual_ms),
        sample_term=sample_term if sample_ms > residual_ms else 0.0,
        resolution=resolution,
    )


def _aggregate_groups(differences: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return (seeds, groups) values with the same row means and the cluster-robust variance."""
    means = differences.mean(axis=1, keepdims=True)
    sums = np.array([np.bincount(groups, deviations) for deviations in differences - means])
    return means + sums * sums.shape[1] / len(groups)


def apply_holm_correction(
    p_values: Sequence[float], significance: float = SIGNIFICANCE
) -> list[bool]:
    """Return whether each of `p_values` is significant at that family-wise error rate."""
    significant = [False] * len(p_values)
    for rank, index in enumerate(np.argsort(p_values, kind="stable").tolist()):
        if p_values[index] * (len(p_values) - rank) >= significance:
            break
        significant[index] = True
    return significant
