"""Table output as CSV, Markdown and text, with user-defined names escaped."""

import re
from pathlib import Path

import pandas as pd

from hcl_bench.report.tables import Table

# An underscore inside a word, and brackets without a link target, are not Markdown syntax.
MARKDOWN_SYNTAX = re.compile(r"[\\`*|<>&$~]|(?<=\])[(\[]|(?<![^\W_])_|_(?![^\W_])")
FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def escape_formula(value: object) -> object:
    is_formula = isinstance(value, str) and value.startswith(FORMULA_PREFIXES)
    return f"'{value}" if is_formula else value


def write_csv(frame: pd.DataFrame, path: Path) -> None:
    text_columns = frame.select_dtypes(exclude="number").columns
    frame = frame.assign(**{column: frame[column].map(escape_formula) for column in text_columns})
    frame.to_csv(path, index=False, float_format="%.6g", lineterminator="\n")


def escape_markdown(text: str) -> str:
    return MARKDOWN_SYNTAX.sub(lambda match: "\\" + match[0], text).replace("\n", " ")


def as_markdown(table: Table) -> str:
    lines = [f"| {' | '.join(map(escape_markdown, line))} |" for line in _to_lines(table)]
    return "\n".join([lines[0], "|---" * len(table[0]) + "|", *lines[1:]]) if table else ""


def as_text(table: Table) -> str:
    lines = _to_lines(table)
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _to_lines(table: Table) -> list[list[str]]:
    return [list(table[0]), *(list(line.values()) for line in table)] if table else []
