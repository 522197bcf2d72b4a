"""Reading a table of numeric and categorical columns, text columns, or image paths."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from hcl_bench.data.limits import check_size
from hcl_bench.data.readers import table_columns, table_splits
from hcl_bench.data.readers.image_files import read_images
from hcl_bench.data.readers.labels import encode_labels, has_unlabeled_marker
from hcl_bench.data.readers.table_cells import (
    MISSING_VALUES,
    drop_placeholders,
    parse_numbers,
    read_cells,
    strip_decimals,
)
from hcl_bench.data.readers.table_columns import FEATURE_KINDS, NO_COLUMN
from hcl_bench.data.readers.table_images import index_images, resolve_images
from hcl_bench.data.samples import SPLITS, TRAIN, Source, to_text_array
from hcl_bench.errors import UserError, format_list
from hcl_bench.settings.schema import DatasetSettings, InputSpec

INTEGER_PATTERN = r"0|-?[1-9]\d{0,17}"


def read_table(path: Path, settings: DatasetSettings, spec: InputSpec) -> Source:
    check_size(path.stat().st_size, settings.max_gb)
    cells = read_cells(path)
    _check_column_settings(path, list(cells), settings)
    total_count, excluded, label_column = len(cells), Counter[str](), str(settings.label_column)

    def exclude_rows(mask: pd.Series, reason: str) -> pd.DataFrame:
        excluded[reason] = int(mask.sum())
        if mask.all():
            raise UserError(f"{path} has only rows {reason}")
        return cells[~mask]

    is_unlabeled = _find_missing_labels(cells[label_column])
    markers = format_list(sorted(set(cells[label_column][is_unlabeled]) - {""}))
    cells = exclude_rows(is_unlabeled, "without a label" + f" ({markers})" * bool(markers))
    splits = pd.Series(0, cells.index)
    if split_column := table_splits.find_split_column(cells, settings):
        splits = table_splits.parse_splits(cells[split_column])
        if SPLITS.index(TRAIN) not in set(splits) or (splits.nunique() < 2 and splits.hasnans):
            raise UserError(
                f"dataset.split_column={split_column} must hold train, and validation or test, "
                f"but holds {format_list(cells[split_column].unique(), 5)}"
            )
        values = format_list(map(repr, cells[split_column][splits.isna()].unique()), 5)
        cells = exclude_rows(splits.isna(), f"whose {split_column} names no split ({values})")

    kinds = _infer_kinds(path, cells.drop(columns=label_column), split_column, settings)
    if group_column := table_columns.find_group_column(cells, kinds, settings):
        kinds[group_column] = "group"
    selected = _select_columns(path, kinds, settings)
    notes = [
        f"{kind}: {format_list(name for name in selected if selected[name] == kind)}"
        for kind in dict.fromkeys(selected.values())
    ]
    if unused := [f"{name} ({kind})" for name, kind in kinds.items() if name not in selected]:
        notes.append(f"not features: {format_list(unused)}")

    (first_column, kind), file_digests = next(iter(selected.items())), None
    if kind == "image paths":
        is_empty = cells[first_column].isin(MISSING_VALUES)
        cells = exclude_rows(is_empty, f"with an empty {first_column}")
        files = resolve_images(cells[first_column], path, settings.image_directory)
        inputs, file_digests, frames = read_images(files, path.parent, settings, spec)
        total_count, excluded = total_count + frames.total(), excluded + frames
    elif kind == "text":
        cells = exclude_rows(cells[first_column] == "", f"with an empty {first_column}")
        rows = cells[list(selected)].to_numpy()
        inputs = to_text_array(" ".join(filter(None, row)) for row in rows)
    else:
        inputs, missing_value_notes = _parse_features(cells, selected)
        notes += missing_value_notes

    groups = None
    if group_column:
        codes, ids = pd.factorize(table_columns.parse_ids(cells[group_column]))
        groups = np.where(codes < 0, len(ids) + np.arange(len(codes)), codes)  # missing: no subject
        notes.append(f"dataset.group_column={group_column}: {len(ids):,} groups, each in one split")
    class_names, labels = encode_labels(_parse_labels(cells[label_column], is_unlabeled.any()))
    split_ids = splits[cells.index].to_numpy(int)
    source = Source(class_names, inputs, labels, split_ids, total_count, +excluded, file_digests)
    columns = () if kind in FEATURE_KINDS else tuple(selected)
    return replace(source, notes=tuple(notes), groups=groups, columns=columns)


def _check_column_settings(path: Path, names: list[str], settings: DatasetSettings) -> None:
    available = list(names)
    for key in ("label_column", "group_column", "split_column"):
        if (name := getattr(settings, key)) in available:
            available.remove(name)
        elif key == "label_column" or (name and name != NO_COLUMN):
            raise UserError(
                f"dataset.{key} is {name or 'unset'}, but must be a column in the "
                f"first line of {path}: {format_list(available)}"
            )
    if unknown := [name for name in settings.columns or () if name not in available]:
        raise UserError(
            f"dataset.columns has {format_list(unknown)}: choose from {format_list(available)}"
        )


def _infer_kinds(
    path: Path, cells: pd.DataFrame, split_column: str | None, settings: DatasetSettings
) -> dict[str, str]:
    kinds = {name: table_columns.infer_column_kind(cells[name]) for name in cells}
    kinds |= {split_column: "split"} if split_column else {}
    image_id_columns = [
        name
        for name in settings.columns or kinds
        if (kinds[name] in ("id", "short unique text") and not name.startswith("Unnamed: "))
        or (settings.columns and settings.image_directory)
    ]
    if image_id_columns and "image paths" not in kinds.values():
        index = index_images(path, settings.image_directory)
        for name in image_id_columns:
            if cells[name].isin(index).mean() > 0.5:
                kinds[name] = "image paths"
    for name in kinds.keys() - {*(settings.columns or ())}:
        if name != split_column and table_splits.is_split_indicator(cells[name]):
            kinds[name] = "unused split or fold"
        elif table_columns.is_repeating_id(cells[name], kinds[name]):
            kinds[name] = "repeating id"
    return kinds


def _select_columns(path: Path, kinds: dict[str, str], settings: DatasetSettings) -> dict[str, str]:
    usable_kinds = ["image paths", *(() if settings.image_directory else (*FEATURE_KINDS, "text"))]
    selected = {name: kind for name, kind in kinds.items() if kind in usable_kinds}
    if settings.image_directory and not selected:
        raise UserError(
            f"no column of {path} names the files in dataset.image_directory="
            f"{settings.image_directory}, with or without their extension: set dataset.columns"
        )
    if settings.columns:
        selected = {
            name: selected.get(name, "numbers" if kinds[name] == "id" else "text")
            for name in settings.columns
        }
    elif not selected:
        selected = {name: "text" for name, kind in kinds.items() if kind == "short unique text"}
    input_kinds = {"features" if kind in FEATURE_KINDS else kind for kind in selected.values()}
    if len(input_kinds) != 1 or ("image paths" in input_kinds and len(selected) > 1):
        column_list = format_list(f"{name} ({kind})" for name, kind in kinds.items())
        raise UserError(
            f"{path} must provide numbers and categories, or text, or one column of images in "
            "dataset.image_directory: choose with 'dataset.columns=[...]' from "
            f"{column_list or 'no other column'}"
        )
    return selected


def _parse_features(cells: pd.DataFrame, kinds: dict[str, str]) -> tuple[pd.DataFrame, list[str]]:
    """Return the columns of `kinds` with parsed numbers, and notes on words that became NaN."""
    numbers = {name: parse_numbers(cells[name]) for name in kinds if kinds[name] == "numbers"}
    comma_columns, could_be_thousands, notes = [], {}, []
    for name, values in numbers.items():
        valid_cells = cells[name][values.notna()]
        comma_columns += [name] if valid_cells.str.contains(",").any() else []
        if len(with_point := valid_cells[valid_cells.str.contains(".", regex=False)]):
            could_be_thousands[name] = with_point.str.fullmatch(r"[-+]?[1-9]\d{0,2}\.\d{3}").all()
        if words := set(cells[name][values.isna()]) - MISSING_VALUES:
            notes.append(f"missing values in {name}: {format_list(sorted(words), 5)}")
    ambiguous = [name for name in could_be_thousands if could_be_thousands[name]]
    lacks_decimal_points = cells.attrs["separator"] == ";" and all(could_be_thousands.values())
    if ambiguous and (comma_columns or lacks_decimal_points):
        raise UserError(
            f"the points in {format_list(ambiguous)} may be thousands separators, as in 1.200: "
            "remove them, or write decimal commas"
        )
    features = cells[sorted(kinds)].assign(**numbers)
    features.attrs["decimal_comma_columns"] = comma_columns
    return features, notes


def _find_missing_labels(column: pd.Series) -> pd.Series:
    is_missing, cells = column.isin(MISSING_VALUES), drop_placeholders(column)
    if cells.nunique() > 1 and strip_decimals(cells).str.fullmatch(INTEGER_PATTERN).all():
        return ~column.index.to_series().isin(cells.index)  # as in a numeric feature
    # Beside a single class, a marker is the other class, as in EU and NA.
    return is_missing if column[~is_missing].nunique() > 1 else column == ""


def _parse_labels(column: pd.Series, has_missing_labels: bool) -> np.ndarray:
    """Return integers or strings. If other labels are missing, -1 is a class like any string."""
    cells = strip_decimals(column)
    if cells.str.fullmatch(INTEGER_PATTERN).all() and not has_missing_labels:
        labels = cells.to_numpy().astype(np.int64)
        if has_unlabeled_marker(values := np.unique(labels)):
            raise UserError(
                f"dataset.label_column={column.name} has {values[0]}, which may be a class or mean "
                "no label: number the classes from 0, or leave the cells of unlabeled rows empty"
            )
        return labels
    spellings = cells.drop_duplicates()
    if len(case_variants := spellings[spellings.str.casefold().duplicated(keep=False)]):
        raise UserError(
            f"{column.name} has labels that differ only in case: {format_list(case_variants)}"
        )
    return cells.to_numpy().astype(str)
