"""The time to report on a large store."""

import time
from dataclasses import replace

from measurement import to_table
from workloads import run_noise_study

from hcl_bench.files import write_json
from hcl_bench.report.building import Report
from hcl_bench.report.paper_results import TABLE1
from hcl_bench.settings.points import Point
from hcl_bench.storage.serialization import serialize_with_checksum
from hcl_bench.storage.store import Store
from hcl_bench.storage.study_store import get_study_path, read_results

RUNS_PER_ROW = 385


def benchmark_report(options, directory):
    """Time a report over 5,005 stored runs of 30 epochs, in the 13 rows of Table 1."""
    templates = run_noise_study(directory, 500, "epochs=30", "seeds=[0]", "device=cpu")
    store = Store(directory / "large_store")
    for row_index, row in enumerate(TABLE1):
        _write_study(store, templates, row_index, *row)
    start = time.perf_counter()
    results = list(read_results(store.root))
    Report(results).write(directory / "report")
    return to_table({f"{len(results):,} runs": f"{time.perf_counter() - start:.1f} s"})


def _write_study(store, templates, row_index, dataset, model, augment):
    """Store one row's study, whose runs are copies of the `templates` results with new seeds."""
    variants = [replace(template.variant_record, trials=[]) for template in templates]
    for run_index in range(RUNS_PER_ROW):
        seed_index, variant_index = divmod(run_index, len(templates))
        template = templates[variant_index]
        run = replace(template.run, seed=1000 * row_index + seed_index)
        store.write(replace(template.record, run=run))
        variants[variant_index].trials.append(replace(template.trial, seed=run.seed, run_id=run.id))
    study = templates[0].study
    conditions = replace(
        study.conditions,
        dataset=replace(study.conditions.dataset, name=dataset),
        model=replace(study.conditions.model, name=model),
        recipe=Point(study.conditions.recipe, augment=augment),
    )
    study = replace(study, id=str(row_index), conditions=conditions, variants=variants)
    write_json(get_study_path(store.root, study.id), serialize_with_checksum(study))
