"""Write a report from stored runs, without training."""

import argparse
import sys
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Literal

from hcl_bench.console import create_progress_bar, format_count, log_message
from hcl_bench.entry_point import run_command
from hcl_bench.errors import UserError
from hcl_bench.files import make_report_path
from hcl_bench.report.options import add_report_arguments
from hcl_bench.settings.constraints import PositiveFloat, validate_value

if TYPE_CHECKING:
    from hcl_bench.storage.results import Result


def main() -> int:
    parser = argparse.ArgumentParser("python -m hcl_bench.report", description=__doc__)
    add_report_arguments(parser)
    return run_command(partial(execute_command, parser.parse_args()))


def execute_command(options: argparse.Namespace) -> int:
    log_message(f"Reading {options.output_dir}")
    from hcl_bench.report.building import Report  # slow to load, so after --help

    all_results = create_progress_bar(_read_selected_results(options), unit="run")
    results = [r for r in all_results if options.budget in (None, r.study.conditions.budget)]
    if not results:
        raise UserError(f"no matching runs in {options.output_dir / 'runs'}")
    variants = sorted({result.variant for result in results})
    report = Report(
        results,
        whole_table1=options.whole_table1,
        reference=validate_value("--reference", options.reference, Literal[*variants] | None),
        margin=validate_value("--margin", options.margin, PositiveFloat | None),
    )
    directory = make_report_path(options.output_dir.absolute())
    log_message(
        f"Writing tables and figures for {format_count(len(results), 'run')} "
        f"in {format_count(len(report.rows), 'row')}"
    )
    report.write(directory)
    log_message(report.format_summary(directory))
    return 0


def _read_selected_results(options: argparse.Namespace) -> Iterator["Result"]:
    from hcl_bench.storage.store import Store
    from hcl_bench.storage.study_index import read_study_index, select_studies
    from hcl_bench.storage.study_store import read_results

    if not options.study:
        yield from read_results(options.output_dir)
        return
    for entry in select_studies(read_study_index(options.output_dir), options.study):
        yield from entry.read_results(Store(options.output_dir))


if __name__ == "__main__":
    sys.exit(main())
