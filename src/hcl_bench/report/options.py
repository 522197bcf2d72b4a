"""The command-line options of a report. This module loads quickly, for --help."""

from argparse import ArgumentParser
from pathlib import Path


def add_report_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("output_dir", type=Path, help="output_dir of the training command")
    add_study_argument(parser)
    parser.add_argument("--budget", help="include only the runs of this budget")
    parser.add_argument("--whole-table1", action="store_true", help="include rows without results")
    parser.add_argument("--reference", help="variant that differences are relative to")
    parser.add_argument("--margin", type=float, help="equivalence margin, in percentage points")


def add_study_argument(parser: ArgumentParser, is_required: bool = False) -> None:
    parser.add_argument(
        "--study",
        action="append",
        required=is_required,
        metavar="NAME",
        help="a study_name or id from `hcl-bench list`; repeat it for several studies",
    )
