"""`hcl-bench predict`. An unreadable input stops the command, and leaves `--output` unchanged."""

import csv
import io
import sys
from argparse import Namespace
from collections.abc import Iterable
from contextlib import nullcontext, redirect_stdout
from itertools import chain
from typing import BinaryIO

from hcl_bench.console import create_progress_bar
from hcl_bench.errors import UserError
from hcl_bench.files import atomic_write
from hcl_bench.inference import load_run
from hcl_bench.inference.files import Prediction, predict_files
from hcl_bench.report.formats import escape_formula


def execute_command(options: Namespace) -> int:
    output, stdout = options.output, sys.stdout.buffer
    for path in options.paths:
        if not path.exists():
            raise UserError(f"path {path} does not exist")
        if output and output.exists() and output.samefile(path):
            raise UserError(f"--output is {output}, which is also an input")
    if output and output.exists() and not output.is_file():
        raise UserError(f"--output is {output}, but must be a regular file")
    with redirect_stdout(sys.stderr):  # a model's own messages must not enter the CSV
        model = load_run(options.run, options.device)
        predictions = predict_files(model, options.paths, options.early_exit)
        predictions = chain([next(predictions)], predictions)  # bad input fails before the header
        if output or not stdout.isatty():
            predictions = create_progress_bar(predictions, unit="sample")
        with atomic_write(output) if output else nullcontext(stdout) as file:
            _write_predictions(predictions, file)
    return 0


def _write_predictions(predictions: Iterable[Prediction], file: BinaryIO) -> None:
    text = io.TextIOWrapper(file, "utf-8", "surrogateescape", newline="")
    try:
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow(["input", "class", "probability"])
        for name, class_name, probability in predictions:
            writer.writerow([*map(escape_formula, (name, class_name)), f"{probability:.6g}"])
    finally:
        text.detach()  # flushes, and leaves `file` open
