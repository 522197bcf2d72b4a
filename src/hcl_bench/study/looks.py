"""Counting how often a comparison has been tested while seeds were added to it."""

from pathlib import Path

from hcl_bench.storage.results import collect_results
from hcl_bench.storage.store import Store
from hcl_bench.storage.study_record import Study
from hcl_bench.storage.study_store import read_studies


def count_looks(study: Study, output_dir: Path) -> int:
    """Return 1 plus the number of stored verdicts on a strict subset of `study.seeds`.

    A study that is already stored keeps its count, so repeating a command changes no verdict.
    """
    names, tested_seed_sets = {variant.name for variant in study.variants}, set()
    for other in read_studies(output_dir):
        if other.id == study.id:
            return other.look
        seeds = other.planned_seeds
        if (
            other.conditions == study.conditions
            and len(names & {variant.name for variant in other.variants}) > 1
            and len(seeds) > 1
            and seeds < study.planned_seeds
        ):
            results = collect_results(other, Store(output_dir).read)
            if seeds == {result.trial.seed for result in results if result.is_final}:
                tested_seed_sets.add(seeds)
    return 1 + len(tested_seed_sets)
