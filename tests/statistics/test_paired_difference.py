import numpy as np
import pandas as pd
import pytest
from scipy import stats
from statsmodels.formula.api import ols
from statsmodels.stats.anova import anova_lm
from statsmodels.stats.multitest import multipletests
from statsmodels.stats.weightstats import DescrStatsW

from hcl_bench.statistics.paired_difference import (
    Difference,
    apply_holm_correction,
    estimate_paired_difference,
)
from hcl_bench.statistics.verdicts import classify_difference, classify_differences


def simulate_differences(rng, seed_count, sample_count, seed_std, interaction_std):
    """Simulate two equally accurate methods with method × sample and per-run random effects."""
    sample_effects = rng.normal(1, 1.5, sample_count) + rng.normal(
        0, interaction_std, (2, 1, sample_count)
    )
    seed_effects = rng.normal(0, seed_std, (2, seed_count, 1))
    first, second = sample_effects + seed_effects > rng.standard_normal(
        (2, seed_count, sample_count), np.float32
    )
    return 100.0 * first - 100.0 * second


@pytest.mark.parametrize("sample_count", [100, 1000, 10_000])
@pytest.mark.parametrize("seed_count", [3, 5, 10])
def test_false_positive_rate_and_coverage_are_nominal_under_null(seed_count, sample_count):
    rng, false_positive_count, covered_count = (
        np.random.default_rng([seed_count, sample_count]),
        0,
        0,
    )
    simulation_count = 2000 if sample_count < 10_000 else 800
    for _ in range(simulation_count):
        effect_stds = rng.choice([0, 0.02, 0.1]), rng.choice([0, 0.3, 0.7])
        difference = estimate_paired_difference(
            simulate_differences(rng, seed_count, sample_count, *effect_stds)
        )
        false_positive_count += classify_difference(
            difference, *apply_holm_correction([difference.p_value]), margin=0.5
        ).verdict in ("better", "worse")
        low, high = difference.compute_interval()
        covered_count += low <= 0 <= high
    assert false_positive_count <= 0.06 * simulation_count
    assert 0.93 * simulation_count <= covered_count <= 0.995 * simulation_count


def test_interval_matches_statsmodels_mean_squares():
    table = simulate_differences(np.random.default_rng(0), 4, 60, 0.3, 1.5)
    long_table = pd.DataFrame(table).stack().rename_axis(["seed", "sample"]).reset_index(name="d")
    anova = anova_lm(ols("d ~ C(seed) + C(sample)", long_table).fit())
    total = anova["mean_sq"] @ [1, 1, -1]
    bounded_mean_squares = anova["mean_sq"] * [3 / stats.chi2.ppf(0.25, 3), 1, -1]
    degrees_of_freedom = (
        bounded_mean_squares.sum() ** 2 / (bounded_mean_squares**2 / anova["df"]).sum()
    )
    expected = stats.t.interval(0.95, degrees_of_freedom, table.mean(), np.sqrt(total / table.size))
    assert estimate_paired_difference(table).compute_interval() == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(20))
def test_holm_correction_and_equivalence_match_statsmodels(seed):
    rng = np.random.default_rng(seed)
    p_values = rng.uniform(0, 0.06, 4)
    assert apply_holm_correction(p_values) == multipletests(p_values, method="holm")[0].tolist()
    differences = rng.normal(0.2, 0.3, 5)
    is_equivalent = DescrStatsW(differences).ttost_mean(-0.5, 0.5)[0] < 0.05
    assert estimate_paired_difference(differences[:, None]).is_within(0.5) == is_equivalent


def test_identical_predictions_are_equivalent_only_on_large_test_set():
    verdicts = [
        classify_difference(estimate_paired_difference(np.zeros((5, n))), False, 0.5)
        for n in (100, 10_000)
    ]
    assert [result.verdict for result in verdicts] == ["undecided", "equivalent"]


def test_required_seed_count_is_smallest_that_decides_at_the_next_look():
    def classify(seed_count, sample_variance=0.01):
        difference = Difference(seed_count, 0.5, 1.0, sample_variance, resolution=0.01)
        return classify_differences([difference], [False], 0.3, look=1 if seed_count == 3 else 2)[0]

    required_seeds = classify(3).seeds_needed
    assert [classify(required_seeds - 1).verdict, classify(required_seeds).verdict] == [
        "undecided",
        "better",
    ]
    assert classify(3, sample_variance=0.1).seeds_needed is None


@pytest.mark.parametrize("group_sizes", [[8] * 125, [1, 2, 4, 25] * 30])
def test_grouped_test_set_keeps_false_positive_rate(group_sizes):
    rng, p_values = np.random.default_rng(0), []
    groups = np.repeat(np.arange(len(group_sizes)), group_sizes)
    for _ in range(800):  # the samples of a subject have the same outcome
        table = simulate_differences(rng, 5, len(group_sizes), 0.02, 0.7)[:, groups]
        estimates = (estimate_paired_difference(table, units) for units in (groups, None))
        p_values.append([estimate.p_value for estimate in estimates])
    grouped_rate, ungrouped_rate = (np.array(p_values) < 0.05).mean(axis=0)
    assert 0.02 < grouped_rate <= 0.06 < 0.1 < ungrouped_rate


def test_following_the_advice_to_add_seeds_keeps_false_positive_rate():
    def has_false_verdict(table, is_corrected):
        seed_count, look = 5, 1
        while seed_count:
            difference = estimate_paired_difference(table[:seed_count])
            (result,) = classify_differences([difference], [False], 0.5, look)
            seed_count, look = result.seeds_needed, look + is_corrected
        return result.verdict in ("better", "worse")

    rng = np.random.default_rng(0)
    tables = [simulate_differences(rng, 100, 200, 0.3, 0) for _ in range(1000)]
    corrected, uncorrected = (np.mean([has_false_verdict(t, c) for t in tables]) for c in (1, 0))
    assert corrected <= 0.06 < uncorrected
