"""`hcl-bench` and `python -m hcl_bench`. A command's module is imported only when it runs."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import NoReturn

from hcl_bench import __version__
from hcl_bench.entry_point import ERROR_EXIT_CODE, run_command
from hcl_bench.report.options import add_report_arguments, add_study_argument

MODULES = {
    "report": "report.__main__",
    "list": "cli.commands.list_studies",
    "predict": "cli.commands.predict",
    "export": "cli.commands.export",
    "clean": "cli.commands.clean",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(ERROR_EXIT_CODE, f"Error: {message} (see {self.prog} --help)\n")


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    sys.path.insert(0, str(Path.cwd()))  # as `python -m` does, for the user's models and methods
    if arguments[:1] == ["train"]:  # Hydra parses its arguments
        from hcl_bench import train

        return train.main(arguments[1:])
    options = _create_parser().parse_args(arguments)
    return run_command(lambda: _execute_command(options))


def _execute_command(options: argparse.Namespace) -> int:
    try:
        return import_module(f"hcl_bench.{MODULES[options.command]}").execute_command(options)
    except BrokenPipeError:  # the reader, such as `head`, has exited
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for the final flush
        return 128 + signal.SIGPIPE


def _create_parser() -> argparse.ArgumentParser:
    parser = _Parser("hcl-bench", description="Does supervising hidden layers help a network?")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    add_command("train", "run a study: the same as python -m hcl_bench.train")
    add_report_arguments(add_command("report", "write a report from stored runs"))
    listing = add_command("list", "show each study's progress, verdict, best run and disk use")
    predict = add_command("predict", "write a CSV of input, class and probability")
    export = add_command("export", "write a run's backbone for use without hcl_bench")
    clean = add_command("clean", "delete the checkpoints of studies, and keep their records")

    for command in (listing, clean):
        command.add_argument("output_dir", type=Path, help="output_dir of the training command")
    for command in (predict, export):
        command.add_argument("run", type=Path, help="a run directory: OUTPUT_DIR/runs/ID")
    predict.add_argument(
        "paths", type=Path, nargs="+", metavar="path", help="a file, a directory or a table"
    )
    predict.add_argument("--output", type=Path, help="the CSV file (default: standard output)")
    predict.add_argument(
        "--early-exit",
        type=float,
        metavar="TOLERANCE",
        help="stop at a confident head; TOLERANCE is an accuracy drop in early_exit.csv, such as 1",
    )
    predict.add_argument("--device", default="cpu", help="such as cuda (default: cpu)")
    export.add_argument("directory", type=Path, help="the directory to write")
    export.add_argument("--onnx", action="store_true", help="also write and verify backbone.onnx")
    add_study_argument(clean, is_required=True)
    clean.add_argument("--yes", action="store_true", help="delete without a prompt")
    return parser


if __name__ == "__main__":
    sys.exit(main())
