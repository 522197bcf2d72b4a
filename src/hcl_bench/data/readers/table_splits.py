"""Recognizing the table columns that assign rows to splits or to cross-validation folds."""

import re

import pandas as pd

from hcl_bench.data.readers.split_names import match_split_names, split_identifier
from hcl_bench.data.readers.table_columns import get_snake_case_name, parse_ids
from hcl_bench.data.samples import SPLITS, TEST, TRAIN, VALIDATION
from hcl_bench.errors import UserError, format_list
from hcl_bench.settings.schema import DatasetSettings

HELD_OUT_PATTERN = "eval(uation)?|(hold|held).?out"
# These match a column name in snake case, which has no digits.
FLAG_PATTERN = (
    f"(is_?|in_|for_)?(?P<split>train(ing)?|test(ing)?|val(id(ation)?)?|{HELD_OUT_PATTERN})"
    "(_?(set|split|fold|flag|mask|data|sample|row|image))?"
)
# Any other flag may be a feature, such as is_valid, test or in_training.
UNAMBIGUOUS_FLAG_PATTERN = "(?!is_?valid$)is.*|in_(train|test|val)|.*(set|split|fold)"
# The prefixes are listed, because skin_fold and protein_fold are features.
FOLD_PATTERN = (
    "((k|cv|s?g?kf|strat(ified)?|group|cross_?val(idation)?|val(id(ation)?)?|train|test|outer|inner"
    "|data(set)?|random|official)_?)*(fold|split|partition|subset|train_?(test|val))s?"
    "(_?(id|idx|index|no|nr|num|number))?"
)
FOLD_CODE_PATTERN = r"(fold|split|f)?[_ ]?-?\d{1,3}|[a-z]|true|false"
FLAG_VALUES = {
    **dict.fromkeys(("1", "true", "t", "yes", "y"), True),
    **dict.fromkeys(("0", "false", "f", "no", "n"), False),
}


def find_split_column(cells: pd.DataFrame, settings: DatasetSettings) -> str | None:
    """Return `dataset.split_column`, or else the column of split names, or else the split flag."""
    if settings.split_column:
        return settings.split_column if settings.split_column in cells else None
    reserved = [settings.label_column, settings.group_column, *(settings.columns or ())]
    candidates = [name for name in cells if name not in reserved]
    names = sorted(name for name in candidates if _has_split_names(cells[name])) or [
        name
        for name in candidates
        if _is_unambiguous_flag(cells[name]) and parse_splits(cells[name]).nunique() > 1
    ]
    if len(names) > 1:
        raise UserError(f"{format_list(names)} all name splits: set dataset.split_column to one")
    flags = [name for name in candidates if _is_flag(cells[name])]
    if not (names or settings.columns) and (
        ambiguous := [name for name in flags if not _is_unambiguous_flag(cells[name])]
    ):
        raise UserError(
            f"column {ambiguous[0]} may be a split flag or a feature: set dataset.split_column="
            f"{ambiguous[0]}, or list the features in dataset.columns"
        )
    return next(iter(names), None)


def parse_splits(column: pd.Series) -> pd.Series:
    """Return each cell's index into SPLITS, or NaN if it names no split."""
    if flagged_split := _get_flagged_split(column):
        flags = parse_ids(column).map(FLAG_VALUES)
        if flags.dropna().all():  # only the flagged rows have a value
            flags = flags.notna()
        other_split = TEST if flagged_split == TRAIN else TRAIN
        return flags.map({True: SPLITS.index(flagged_split), False: SPLITS.index(other_split)})
    splits = {cell: names[0] for cell in column.unique() if (names := match_split_names(cell))}
    held_out = VALIDATION if TEST in splits.values() else TEST
    splits |= dict.fromkeys(column[column.str.fullmatch(HELD_OUT_PATTERN, case=False)], held_out)
    return column.map({cell: SPLITS.index(split) for cell, split in splits.items()})


def is_split_indicator(column: pd.Series) -> bool:
    """Return whether `column` holds split names, a split flag, or the codes of folds or splits."""
    if re.fullmatch(FOLD_PATTERN, get_snake_case_name(column)):
        codes = parse_ids(column).dropna().drop_duplicates()
        is_code = codes.str.fullmatch(FOLD_CODE_PATTERN) | codes.map(match_split_names).astype(bool)
        if is_code.all():
            return True
    return _is_flag(column) or _has_split_names(column)


def _has_split_names(column: pd.Series) -> bool:
    is_named_split = "split" in split_identifier(str(column.name))
    if _is_flag(column) or not (
        is_named_split or column.str.lower().isin(("train", "training")).any()
    ):
        return False
    splits = parse_splits(column)
    is_mostly_splits = splits.nunique() > 1 and splits.notna().mean() > 0.5
    return bool(is_mostly_splits or (is_named_split and splits.notna().any()))


def _get_flagged_split(column: pd.Series) -> str | None:
    """Return the split of the true rows, if `column` is boolean and is named like is_train."""
    match = re.fullmatch(FLAG_PATTERN, get_snake_case_name(column))
    if not (match and parse_ids(column).dropna().isin(FLAG_VALUES).all()):
        return None
    return next(iter(match_split_names(match["split"])), TEST)


def _is_flag(column: pd.Series) -> bool:
    return bool(_get_flagged_split(column)) and column.nunique() > 1


def _is_unambiguous_flag(column: pd.Series) -> bool:
    name = get_snake_case_name(column)
    return _is_flag(column) and bool(re.fullmatch(UNAMBIGUOUS_FLAG_PATTERN, name))
