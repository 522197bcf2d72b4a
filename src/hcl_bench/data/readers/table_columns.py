"""Inferring a table column's kind and role from its name and its string cells."""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from hcl_bench.data.preprocessing.table_encoding import MAX_CATEGORIES
from hcl_bench.data.readers.image_files import IMAGE_SUFFIXES
from hcl_bench.data.readers.split_names import split_identifier
from hcl_bench.data.readers.table_cells import drop_placeholders, strip_decimals
from hcl_bench.errors import UserError, format_list
from hcl_bench.settings.schema import DatasetSettings

# It includes forms that `parse_numbers` rejects, so that they cause an error instead of becoming
# categories. The lookahead excludes dates and versions, such as 16.09.2024.
NUMBER_PATTERN = r"(?!.*\.\d\d?\.\d)[-+−(]?[$€£]?\s?[\d.,'\s]*\d[.,]?(e[-+]?\d+)?\s?[-)%$€£]?"
ID_WORDS = {"id", "idx", "index", "uuid", "key", "row"}
# These match a column name in snake case.
ID_PATTERN = "(.*_)?(id|uid|uuid|guid|pid|mrn)|id_.*"
SUBJECT_PATTERN = (
    "(patient|subject|subj|participant|person|user|customer|client|speaker|author|donor|lesion)"
    "_?(id|idx|index|key|no|nr|nbr|num|number|name|code)?"
)
MIN_GROUP_COUNT = 10  # an id with fewer values may be a category, such as store_type_id
NO_COLUMN = "none"  # as dataset.group_column or dataset.split_column; null infers the column
MAX_NAME_WORDS = 3
MAX_LABEL_CHANGE_RATE = 0.25  # between neighboring values of a feature that determines the label
FEATURE_KINDS = ("numbers", "categories")
MIN_TEXT_WORDS = 6  # mean words per cell that distinguishes text from names


def infer_column_kind(column: pd.Series) -> str:
    cells = strip_decimals(drop_placeholders(column).str.lower())
    if cells.nunique() < 2 and len(cells) in (0, len(column)):
        return "constant"
    if cells.map(lambda cell: Path(cell[-9:]).suffix in IMAGE_SUFFIXES).mean() > 0.9:
        return "image paths"
    name, is_unique = str(column.name), cells.nunique() > 0.9 * len(cells)
    if name.startswith("Unnamed: ") or (
        is_unique and ID_WORDS & {*split_identifier(name)[-1:]} and _has_no_fractions(cells)
    ):
        return "id"
    is_number = cells.str.fullmatch(NUMBER_PATTERN)
    # The second mean counts a frequent word for a missing value only once.
    if max(is_number.mean(), is_number[~cells.duplicated()].mean()) > 0.9:
        return "id" if _is_row_index(cells) else "numbers"
    is_long = cells.str.split().str.len().mean() >= MIN_TEXT_WORDS or cells.str.len().mean() > 50
    if cells.nunique() <= 0.5 * len(cells):
        is_prose = cells.str.len().mean() > 100 or (is_long and cells.nunique() > MAX_CATEGORIES)
        return "text" if is_prose else "categories"
    return "text" if is_long else "short unique text"


def get_snake_case_name(column: pd.Series) -> str:
    """Return the name of `column` in snake case, without digits."""
    return "_".join(split_identifier(str(column.name)))


def is_repeating_id(column: pd.Series, kind: str) -> bool:
    """Return whether `column` is named like an id or a subject, and has a value twice."""
    name = get_snake_case_name(column)
    if kind in ("text", "image paths") or not re.fullmatch(f"{ID_PATTERN}|{SUBJECT_PATTERN}", name):
        return False
    ids = parse_ids(column).dropna()
    if not (1 < ids.nunique() < len(ids) and _has_no_fractions(ids)):
        return False
    # A few values can be categories, as in subject: math, art, music, or customer: 0, 1.
    has_digits = ids.nunique() > 2 and ids.str.contains(r"\d").all()
    has_id_values = has_digits or ids.nunique() >= MIN_GROUP_COUNT
    is_phrase = ids.str.split().str.len().mean() > MAX_NAME_WORDS  # such as an email's subject
    return bool(re.fullmatch(ID_PATTERN, name) or (has_id_values and not is_phrase))


def find_group_column(
    cells: pd.DataFrame, kinds: dict[str, str], settings: DatasetSettings
) -> str | None:
    """Return `dataset.group_column`, or else the one repeating id. Reject an ambiguous column."""
    if settings.group_column:
        return settings.group_column if settings.group_column in cells else None
    labels, names = cells[settings.label_column], []
    for name, kind in kinds.items():
        if kind not in ("repeating id", *FEATURE_KINDS) or name in (settings.columns or ()):
            continue
        ids = parse_ids(cells[name]).dropna()
        id_count, determines_label = ids.nunique(), labels.groupby(ids).nunique().max() == 1
        if kind in FEATURE_KINDS:  # an id under any other name shows by predicting the label
            is_ambiguous = determines_label and id_count >= MIN_GROUP_COUNT * labels.nunique()
            is_ambiguous = is_ambiguous and (kind == "categories" or _is_nominal(ids, labels))
        elif determines_label and id_count <= labels.nunique():  # the label's code, as class_id
            continue
        else:
            is_ambiguous = id_count < MIN_GROUP_COUNT
            names += [] if is_ambiguous else [name]
        if is_ambiguous and not settings.columns:
            raise UserError(
                f"column {name} repeats {id_count} values, which may be subjects or categories: "
                f"set dataset.group_column={name}, or list the features in dataset.columns"
            )
    if len(names) > 1:
        raise UserError(
            f"{format_list(names)} are repeating ids: set dataset.group_column to the one whose "
            f"rows must stay in one split, or to {NO_COLUMN}"
        )
    return next(iter(names), None)


def parse_ids(column: pd.Series) -> pd.Series:
    """Return the ids in one spelling, with NaN for missing cells."""
    return strip_decimals(drop_placeholders(column).str.lower()).reindex(column.index)


def _is_nominal(ids: pd.Series, labels: pd.Series) -> bool:
    """Return whether `ids` are repeating integers whose order does not explain the `labels`."""
    if 2 * ids.nunique() > len(ids) or not ids.str.fullmatch(r"\d{1,18}").all():
        return False
    by_value = labels.groupby(ids.astype(np.int64)).first()
    return bool((by_value != by_value.shift()).mean() > MAX_LABEL_CHANGE_RATE)


def _has_no_fractions(cells: pd.Series) -> bool:
    return not any(re.fullmatch(r"-?\d*[.,]\d+", cell) for cell in cells)


def _is_row_index(cells: pd.Series) -> bool:
    """Return whether `cells` are distinct integers that are increasing or have no gaps."""
    if not (cells.is_unique and cells.str.fullmatch(r"\d{1,18}").all()):
        return False
    numbers = cells.astype(np.int64)
    return bool(numbers.is_monotonic_increasing or np.ptp(numbers) + 1 == len(numbers))
