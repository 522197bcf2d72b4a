"""Replaying studies on a table of scores, which stands for the population of seeds and samples."""

from itertools import cycle, islice, permutations
from statistics import fmean
from typing import NamedTuple

import numpy as np
from tuning_procedures import VARIANTS

from hcl_bench.statistics.paired_difference import SIGNIFICANCE, estimate_paired_difference

SEED_COUNT = 5


class ReplaySummary(NamedTuple):
    """Rates are fractions of the studies. Differences and accuracies are in percent."""

    coverage: float
    false_verdict_rate: float
    median_half_width: float
    true_difference: float
    baseline_accuracy: float
    run_count: float  # the mean of a study with both variants
    boundary_rate: float  # of the searches


class Population:
    """All studies that `procedure` can produce from `replicates`."""

    def __init__(self, procedure, setup, replicates):
        self.procedure, self.replicates = procedure, replicates
        search_replicates = permutations(replicates, 1 + procedure.has_confirmation)
        self.tunings = {key: procedure.tune_variants(setup, key) for key in search_replicates}
        self.true_difference = fmean(
            _compute_accuracy(replicate, tuning, "hcl")
            - _compute_accuracy(replicate, tuning, "baseline")
            for key, tuning in self.tunings.items()
            for replicate in (replicates if procedure.is_shared else key)
        )

    def compute_baseline_accuracy(self):
        """Return the mean over reported runs. A shared search's own seeds are never reported."""
        return fmean(
            _compute_accuracy(replicate, tuning, "baseline")
            for key, tuning in self.tunings.items()
            for replicate in self.replicates
            if (replicate in key) != self.procedure.is_shared
        )

    def draw_study(self, rng):
        """Return each variant's test scores (seeds, samples), and the study's number of runs."""
        tunings = list(self.tunings.values())
        indices = rng.integers(len(self.replicates), size=SEED_COUNT)
        if self.procedure.is_shared:
            tunings = [tunings[rng.integers(len(tunings))]] * SEED_COUNT
            run_count = tunings[0].run_count + len(VARIANTS) * SEED_COUNT
        else:  # the best trial is the reported run
            tunings = [tunings[index] for index in indices]
            run_count = sum(tuning.run_count for tuning in tunings)
        runs = [(self.replicates[i], tuning) for i, tuning in zip(indices, tunings, strict=True)]
        scores = {
            name: np.stack([replicate.get_test_scores(t.points[name]) for replicate, t in runs])
            for name in VARIANTS
        }
        return scores, run_count


def replay_studies(procedure, setup, table, study_count):
    """Replay `study_count` studies. `table` lists the replicates of each validation split.

    A shared search runs on one of the splits with several seeds, and its true difference is that
    of this split. Accuracy is measured on those splits for every procedure, so it is paired.
    """
    rng = np.random.default_rng(0)
    fixed_splits = [Population(procedure, setup, split) for split in table if len(split) > 1]
    populations = fixed_splits
    if not procedure.is_shared:
        populations = [Population(procedure, setup, [split[0] for split in table])]
    outcomes = [_replay_study(p, rng) for p in islice(cycle(populations), study_count)]
    is_covered, is_false_verdict, half_widths, run_counts = np.array(outcomes).T
    boundary_counts = [t.boundary_count for p in populations for t in p.tunings.values()]
    return ReplaySummary(
        coverage=is_covered.mean(),
        false_verdict_rate=is_false_verdict.mean(),
        median_half_width=np.median(half_widths),
        true_difference=fmean(population.true_difference for population in populations),
        baseline_accuracy=fmean(split.compute_baseline_accuracy() for split in fixed_splits),
        run_count=run_counts.mean(),
        boundary_rate=fmean(boundary_counts) / len(VARIANTS),
    )


def _replay_study(population, rng):
    """Compare HCL to the baseline, and to the HCL of an independent study, on one new test set."""
    (scores, run_count), (other_scores, _) = population.draw_study(rng), population.draw_study(rng)
    sample_count = scores["hcl"].shape[1]
    bootstrap_samples = rng.integers(sample_count, size=sample_count)
    difference, null_difference = (
        estimate_paired_difference((scores["hcl"] - reference).take(bootstrap_samples, axis=1))
        for reference in (scores["baseline"], other_scores["hcl"])
    )
    low, high = difference.compute_interval()
    is_covered = low <= population.true_difference <= high
    return is_covered, null_difference.p_value < SIGNIFICANCE, (high - low) / 2, run_count


def _compute_accuracy(replicate, tuning, variant):
    return replicate.get_test_scores(tuning.points[variant]).mean()
