"""The input of a report: a study joined with the records of its runs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hcl_bench.evaluation.measurement import Measurement, unpack_classes
from hcl_bench.heads.head import OUTPUT
from hcl_bench.storage.record import Record
from hcl_bench.storage.run import Run
from hcl_bench.storage.study_record import Study, Trial, VariantRecord
from hcl_bench.training import metrics


@dataclass(frozen=True)
class Result:
    """A run's record with the study, variant and trial that use it."""

    study: Study
    variant_record: VariantRecord
    trial: Trial
    record: Record

    @property
    def run(self) -> Run:
        return self.record.run

    @property
    def variant(self) -> str:
        return self.variant_record.name

    @property
    def is_final(self) -> bool:
        return self.trial.stage == "final"

    @property
    def is_selected(self) -> bool:
        """Whether this run has the point that its search selected."""
        variant, trial = self.variant_record, self.trial
        return trial.point == dict(variant.choices_by_seed).get(trial.seed, variant.choice)

    @property
    def test_groups(self) -> np.ndarray | None:
        """The group index of each test sample, or None if the samples are independent."""
        return unpack_classes(self.study.test_groups) if self.study.test_groups else None

    @cached_property
    def measurement(self) -> Measurement | None:
        """The study's measurement. None for a search run, even if another study evaluated it."""
        key = self.study.conditions.evaluation_config.key
        return self.record.measurements.get(key) if self.is_final else None

    @property
    def measured(self) -> Measurement:
        assert self.measurement, "only a final run that is done has a measurement"
        return self.measurement

    def get_output_name(self, coarse: bool) -> str | None:
        """Return the main output's name or, if `coarse`, the last branch's (None without one)."""
        if not coarse:
            return OUTPUT
        return self.run.branch.name if self.run.branch else None

    def get_accuracy(self, split: str = "test", coarse: bool = False) -> float | None:
        if not self.measurement or not (name := self.get_output_name(coarse)):
            return None
        return (self.measured.test_acc if split == "test" else self.measured.train_acc)[name]

    @property
    def has_predictions(self) -> bool:
        return bool(self.study.test_labels and self.measurement and self.measured.predictions)

    def get_classes(self, coarse: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Return the labels and the predicted classes of the test samples."""
        labels = unpack_classes(self.study.test_labels)
        if coarse and (branch := self.run.branch):
            predicted = unpack_classes(self.measured.predictions[branch.name])
            return np.array(branch.parents)[labels], predicted
        return labels, unpack_classes(self.measured.predictions[OUTPUT])

    def get_score(self, coarse: bool = False) -> float | None:
        """Return the study's metric on the test split."""
        accuracy, metric = self.get_accuracy(coarse=coarse), self.study.conditions.metric
        if accuracy is None or metric == "accuracy":
            return accuracy
        return metrics.compute_score(metric, *self.get_classes(coarse))

    def compute_sample_scores(self, coarse: bool = False) -> np.ndarray:
        return metrics.compute_sample_scores(
            self.study.conditions.metric, *self.get_classes(coarse)
        )

    def is_at_chance_level(self, coarse: bool = False) -> bool:
        """Return True if a trained output scores no higher than predicting the majority class."""
        if not self.has_predictions or not (coarse or self.record.monitored_output == OUTPUT):
            return False
        metric, (labels, predicted) = self.study.conditions.metric, self.get_classes(coarse)
        score = metrics.compute_score(metric, labels, predicted)
        return score <= metrics.compute_majority_class_score(metric, labels)


def collect_results(study: Study, read_record: Callable[[str], Record | None]) -> Iterator[Result]:
    """Return the finished runs of `study`. `read_record` maps a run id to its record."""
    results, pending_seeds = [], set[int]()
    for variant_record in study.variants:
        if study.conditions.search_scope == "per_seed":  # a running search has no final trial yet
            decided_seeds = {t.seed for t in variant_record.trials if t.stage == "final"}
            pending_seeds |= study.planned_seeds - decided_seeds
        for trial in variant_record.trials:
            record = read_record(trial.run_id)
            result = record and Result(study, variant_record, trial, record)
            if result and (result.measurement or not (result.is_final and result.record.is_done)):
                results.append(result)
            elif trial.stage == "final":
                pending_seeds.add(trial.seed)
    # A seed counts once every variant has it, so that all means are over the same seeds.
    return (
        result for result in results if not (result.is_final and result.trial.seed in pending_seeds)
    )
