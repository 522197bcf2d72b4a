"""Reading a table file's cells as strings, and parsing them as numbers or categories."""

import csv
import io
import re
import unicodedata
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd

from hcl_bench.errors import UserError, format_list, summarize_error

SEPARATORS = ",;\t"
QUOTED_PATTERN = '"(?:[^"]|"")*+"'
# In any column, labels included: ? and the markers of pandas, except None, a common class name.
MISSING_VALUES = {
    *("", "?", "NA", "N/A", "n/a", "#N/A", "#N/A N/A", "#NA", "<NA>", "NULL", "null"),
    *("NaN", "nan", "-NaN", "-nan", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN"),
    *("#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NAME?", "#NULL!"),  # a spreadsheet's errors
}
# These say nothing about a column's kind, although some can be categories.
PLACEHOLDERS = {*map(str.lower, MISSING_VALUES), "none", "-", ".", "unknown"}


def read_cells(path: Path) -> pd.DataFrame:
    """Return the cells as strings under their column names, indexed by line number.

    The header determines the separator, which is stored in `attrs["separator"]`.
    """
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8: save it as CSV UTF-8") from error
    body = re.sub(r"\A(sep=.\n)?( *\n)*", "", text)  # Excel's separator line, and blank lines
    skipped_count = text.count("\n", 0, len(text) - len(body))
    header = re.sub('"[^"]*"', "", body[: body.find("\n")])
    separator = max(SEPARATORS, key=header.count)
    # If each line is a complete row, a quotation mark in a TSV file cannot join lines.
    tab_counts = {line.count("\t") for line in body.split("\n") if line}
    is_literal = separator == "\t" and len(tab_counts) == 1
    if '"' in text and not is_literal:
        _check_quotes(path, text, separator)
    try:
        cells = pd.read_csv(
            io.BytesIO(text.encode()),
            sep=separator,
            header=None,
            dtype=str,
            na_filter=False,
            skiprows=skipped_count,
            skip_blank_lines=False,
            quoting=csv.QUOTE_NONE if is_literal else csv.QUOTE_MINIMAL,
        )
    except ValueError as error:
        cause = summarize_error(error)
        raise UserError(f"{path} needs a name for each column in its header: {cause}") from error
    line_counts = 1 + np.array(["".join(row).count("\n") for row in cells.to_numpy()])
    cells.index = skipped_count + 1 + line_counts.cumsum() - line_counts
    cells = (cells.map(_unquote_cell) if is_literal else cells).map(normalize_text)
    cells = cells.loc[(cells != "").any(axis=1), (cells != "").any(axis=0)]
    if len(cells) < 2:
        raise UserError(f"{path} has no rows below a header")
    names = [name or f"Unnamed: {index}" for index, name in cells.iloc[0].items()]
    if duplicates := [name for name, count in Counter(names).items() if count > 1]:
        raise UserError(f"{path} has two columns named {format_list(duplicates)}")
    # Concatenated files repeat the header.
    cells = cells[(cells != cells.iloc[0]).any(axis=1)].set_axis(names, axis=1)
    cells.attrs["separator"] = separator
    return cells


def normalize_text(text: str) -> str:
    return unicodedata.normalize("NFC", text.strip()).replace("\r\n", "\n").replace("\xa0", " ")


def strip_decimals(cells: pd.Series) -> pd.Series:
    """Replace 1.0 with 1, because spreadsheets may write integers with decimals."""
    return cells.str.replace(r"^(-?\d+)[.,]0{1,2}$", r"\1", regex=True)


def drop_placeholders(column: pd.Series) -> pd.Series:
    return column[~column.str.lower().isin(PLACEHOLDERS)]


def parse_numbers(column: pd.Series, has_decimal_comma: bool = False) -> pd.Series:
    """Parse numbers with a decimal point or a decimal comma. A cell without a digit becomes NaN.

    1,200 is ambiguous, unless `has_decimal_comma` is true or another cell decides.
    """
    if pd.api.types.is_numeric_dtype(column):
        return column.astype(float)
    cells = drop_placeholders(_to_strings(column).reset_index(drop=True)).str.replace("−", "-")
    cells = cells[cells.str.contains(r"\d|^[-+]?(?:inf|infinity|∞)$", case=False)]
    with_comma = cells[cells.str.contains(",")]
    could_be_thousands = with_comma.str.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}").all()
    if has_decimal_comma or not (could_be_thousands or cells.str.contains(".", regex=False).any()):
        cells = cells.str.replace(",", ".")
    numbers = pd.to_numeric(cells, errors="coerce").astype(float)
    if len(invalid := numbers.index[~(numbers.abs() < np.finfo(np.float32).max)]):
        raise UserError(
            f"column {column.name} is numeric, but line {column.index[invalid[0]]} has "
            f"{column.iloc[invalid[0]]}: write numbers without units or thousands separators, "
            "and leave missing values empty"
        )
    return numbers.reindex(range(len(column))).set_axis(column.index)


def unify_spellings(cells: pd.Series) -> pd.Series:
    """Give one spelling to the cells that pandas parses alike, such as TRUE and True."""
    spellings = {_get_parsed_text(cell): cell for cell in sorted(cells.unique(), reverse=True)}
    return cells.map({cell: spellings[_get_parsed_text(cell)] for cell in cells.unique()})


def match_categories(column: pd.Series, categories: list[str]) -> np.ndarray:
    """Return each cell's index into `categories`, or -1, by its spelling or else by its value."""

    def parse_value(cell: str) -> str | float:
        is_number = re.fullmatch(r"[-+]?\d*\.?\d+", cell)
        return float(cell) if is_number else _get_parsed_text(cell)

    by_spelling = {category: index for index, category in enumerate(categories)}
    by_value = {parse_value(category): index for category, index in by_spelling.items()}
    codes, cells = pd.factorize(_to_strings(column))
    indices = [by_spelling.get(cell, by_value.get(parse_value(cell), -1)) for cell in cells]
    return np.array(indices, int)[codes]


def _to_strings(column: pd.Series) -> pd.Series:
    return column.astype("string").fillna("").map(normalize_text).astype(str)


def _get_parsed_text(cell: str) -> str:
    if cell in MISSING_VALUES or cell == "None":  # pandas does not distinguish these
        return ""
    return cell.lower() if cell.lower() in ("true", "false") else cell


def _unquote_cell(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if re.fullmatch(QUOTED_PATTERN, cell) else cell


def _check_quotes(path: Path, text: str, separator: str) -> None:
    """Reject a quotation mark that joins lines and is closed in the middle of a cell."""
    other = f"[^{separator}\n]"
    for match in re.finditer(f"{QUOTED_PATTERN}({other}*)|{other}+", text):
        if match[1] and match[1].strip() and "\n" in match[0]:
            line = text.count("\n", 0, match.start()) + 1
            raise UserError(
                f"line {line} of {path} has a quotation mark that its cell does not close: "
                "quote the cell, and double the quotation marks inside it"
            )
