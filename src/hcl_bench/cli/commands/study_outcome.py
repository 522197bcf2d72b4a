"""A study's verdicts and best run, computed by the report's code from few of its records."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from hcl_bench.report.conclusions import build_conclusions
from hcl_bench.report.names import format_verdict, get_variant_name
from hcl_bench.report.rows import group_rows
from hcl_bench.storage.results import Result, collect_results
from hcl_bench.storage.store import Store
from hcl_bench.storage.study_index import StudyEntry


def compute_outcome(entry: StudyEntry, store: Store) -> dict[str, str]:
    """Return the columns of `hcl-bench list` that depend on the content of records."""
    results = list(entry.format1_results or _read_verdict_results(entry, store))
    rows = group_rows(results)
    variants_by_verdict = defaultdict(list)
    for conclusion in build_conclusions(rows):
        test = conclusion.test_result
        if verdict := format_verdict(test.verdict, test.is_partial, conclusion.qualifier, None):
            variants_by_verdict[verdict].append(get_variant_name(conclusion.cell.label))
    verdicts = (f"{', '.join(names)}: {verdict}" for verdict, names in variants_by_verdict.items())

    reported = [r for row in rows for cell in row.cells for r in cell.reported]
    best = max(reported, key=lambda result: result.record.validation_score or (), default=None)
    finished_seeds = {result.trial.seed for result in results if result.is_final}
    planned_seeds = finished_seeds | entry.study.planned_seeds
    return {
        "Seeds": f"{len(finished_seeds)}/{len(planned_seeds)}",
        "Best run": best.run.id if best else "",
        "Verdict": "; ".join(verdicts),
    }


def _read_verdict_results(entry: StudyEntry, store: Store) -> Iterator[Result]:
    """Return the final results, and the search results that show which axes were searched.

    A verdict depends on the search only through the axes that have two values with a record.
    """
    read_record, variants = cache(store.read), []
    for variant in entry.study.variants:
        trials, axis_values = [], defaultdict[str, set[object]](set)
        for trial in variant.trials:
            if trial.stage == "final":
                trials.append(trial)
            elif any(
                len(axis_values[axis]) < 2 and value not in axis_values[axis]
                for axis, value in trial.point.items()
            ) and read_record(trial.run_id):
                trials.append(trial)
                for axis, value in trial.point.items():
                    axis_values[axis].add(value)
        variants.append(replace(variant, trials=trials))
    return collect_results(replace(entry.study, variants=variants), read_record)
