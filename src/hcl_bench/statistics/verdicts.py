"""Classification of variants as better, worse, equivalent, undecided or unstable."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from hcl_bench.statistics.paired_difference import (
    Difference,
    apply_holm_correction,
    estimate_paired_difference,
    get_significance,
)
from hcl_bench.storage.results import Result

# The final runs of one variant at its selected point, including diverged and failed runs.
FinalResults = Sequence[Result]
MAX_DEFAULT_MARGIN = 0.5  # percentage points


@dataclass(frozen=True)
class HypothesisTestResult:
    """The test of one variant against the reference. `verdict` is empty below two seed pairs."""

    verdict: str = ""
    difference: Difference | None = None
    margin: float = 0.0
    seeds_needed: int | None = None  # estimated seed count that would resolve "undecided"
    look: int = 1  # selects the significance level: see `get_significance`
    is_partial: bool = False  # whether the verdict is withheld until all planned seeds finish

    @property
    def interval(self) -> tuple[float, float] | None:
        return self.difference.compute_interval() if self.difference and self.verdict else None

    def to_columns(self) -> dict[str, float | str | None]:
        """Return this result under the column names of table.csv."""
        difference, interval = self.difference, self.interval
        return {
            "difference": difference.mean if difference else None,
            **dict(zip(("ci_low", "ci_high"), interval or (None, None), strict=True)),
            "verdict": self.verdict,
            "margin": self.margin or None,
            "p_value": difference.p_value if difference and interval else None,
            "seeds_needed": self.seeds_needed,
        }


def compare_to_reference(
    reference: FinalResults,
    variants: Sequence[FinalResults],
    margin: float | None = None,
    coarse: bool = False,
) -> list[HypothesisTestResult]:
    """Test each of `variants` against `reference`, as one family for Holm's correction."""
    margin = get_default_margin(reference) if margin is None else margin
    all_results = [result for results in (reference, *variants) for result in results]
    look = max((result.study.look for result in all_results), default=1)
    unstable_flags = [
        bool(find_unstable_runs([*reference, *variant], coarse)) for variant in variants
    ]
    differences = [compute_difference(variant, reference, coarse) for variant in variants]
    test_results = classify_differences(differences, unstable_flags, margin, look)
    # Testing after every stop of an unfinished study would inflate the error rate.
    return [
        HypothesisTestResult(difference=result.difference, is_partial=True)
        if result.verdict != "unstable" and _has_pending_seeds(variant)
        else result
        for variant, result in zip(variants, test_results, strict=True)
    ]


def classify_differences(
    differences: Sequence[Difference | None], unstable_flags: list[bool], margin: float, look: int
) -> list[HypothesisTestResult]:
    """Return the verdicts of one family of comparisons, with Holm's correction."""
    p_values = [
        difference.p_value if difference and difference.pairs > 1 and not is_unstable else 1.0
        for difference, is_unstable in zip(differences, unstable_flags, strict=True)
    ]
    significant_flags = apply_holm_correction(p_values, get_significance(look))
    return [
        HypothesisTestResult("unstable")
        if is_unstable
        else classify_difference(difference, is_significant, margin, len(differences), look)
        for difference, is_unstable, is_significant in zip(
            differences, unstable_flags, significant_flags, strict=True
        )
    ]


def _has_pending_seeds(results: FinalResults) -> bool:
    planned_seeds = {seed for result in results for seed in result.study.planned_seeds}
    return not planned_seeds <= {result.trial.seed for result in results}


def classify_difference(
    difference: Difference | None,
    is_significant: bool,
    margin: float,
    comparison_count: int = 1,
    look: int = 1,
) -> HypothesisTestResult:
    """Return the verdict for `difference`, with `margin` as the equivalence margin."""
    if not difference or difference.pairs < 2:
        return HypothesisTestResult(difference=difference)
    # An interval that omits the test samples' variance is too narrow to establish equivalence.
    if not difference.resolution:
        margin = 0.0
    if is_significant:
        verdict = "better" if difference.mean > 0 else "worse"
        return HypothesisTestResult(verdict, difference, margin, look=look)
    if difference.is_within(margin, get_significance(look)):
        return HypothesisTestResult("equivalent", difference, margin, look=look)
    next_significance = get_significance(look + 1)
    required_seeds = difference.estimate_required_seeds(margin, comparison_count, next_significance)
    return HypothesisTestResult("undecided", difference, margin, required_seeds, look)


def compute_difference(
    variant: FinalResults, reference: FinalResults, coarse: bool = False
) -> Difference | None:
    """Estimate `variant` minus `reference` over their common seeds, or None if there are none.

    If any run has no stored predictions, the estimate covers the variance over seeds only.
    """
    reference_by_seed = {result.run.seed: result for result in reference if result.measurement}
    pairs = [
        (result, reference_by_seed[result.run.seed])
        for result in variant
        if result.measurement and result.run.seed in reference_by_seed
    ]
    if not pairs:
        return None
    if all(result.has_predictions for pair in pairs for result in pair):
        sample_differences = [
            result.compute_sample_scores(coarse) - reference_result.compute_sample_scores(coarse)
            for result, reference_result in pairs
        ]
        return estimate_paired_difference(np.array(sample_differences), pairs[0][0].test_groups)
    scores = np.array([[result.get_score(coarse) for result in pair] for pair in pairs])
    return estimate_paired_difference(scores[:, :1] - scores[:, 1:])


def find_unstable_runs(results: FinalResults, coarse: bool = False) -> list[Result]:
    """Return the runs that diverged, failed or did not beat the majority-class score."""
    return [
        result
        for result in results
        if not result.record.is_done or result.is_at_chance_level(coarse)
    ]


def get_default_margin(reference: FinalResults) -> float:
    """Return 10% of the mean validation error of `reference`, capped at `MAX_DEFAULT_MARGIN`."""
    errors = [
        100 - score.percent for result in reference if (score := result.record.validation_score)
    ]
    return min(fmean(errors or [100]) / 10, MAX_DEFAULT_MARGIN)
