"""Finding the image files that a table names by path, file name or id."""

import re
from collections import defaultdict
from pathlib import Path

import pandas as pd

from hcl_bench.data.readers.directory_layout import walk_files
from hcl_bench.data.readers.image_files import IMAGE_SUFFIXES
from hcl_bench.data.readers.split_names import match_split_names
from hcl_bench.data.readers.table_cells import normalize_text
from hcl_bench.errors import UserError, format_list

IMAGE_DIRECTORY_PATTERN = "image|img|photo|jpe?g|png|train"


def index_images(table_path: Path, image_directory: Path | None) -> dict[str, set[Path]]:
    """Map image files' names and relative paths, with and without extension, to the files.

    The default for `image_directory` is the directories beside the table that are named after it
    or its split, or else those that are named after images.
    """
    if image_directory and not image_directory.is_dir():
        raise UserError(f"dataset.image_directory is {image_directory}, which is not a directory")
    siblings = [entry for entry in table_path.parent.iterdir() if entry.is_dir()]
    stem, splits = table_path.stem, set(match_split_names(table_path.stem))
    directories = (
        ([image_directory] if image_directory else [])
        or [d for d in siblings if d.name == stem or splits & {*match_split_names(d.name)}]
        or [d for d in siblings if re.search(IMAGE_DIRECTORY_PATTERN, d.name.lower())]
    )
    index = defaultdict(set)
    for directory in directories:
        for file in (f for f in walk_files(directory) if f.suffix.lower() in IMAGE_SUFFIXES):
            for root in (file.parent, directory, directory.parent):
                name = normalize_text(file.relative_to(root).as_posix())
                index[name].add(file)
                index[name.removesuffix(file.suffix)].add(file)
    return dict(index)


def resolve_images(column: pd.Series, table_path: Path, image_directory: Path | None) -> list[Path]:
    """Return the one file that each cell of `column` names."""
    names = column.str.replace("\\", "/")
    files = [(image_directory or table_path.parent) / name for name in names]
    if all(file.is_file() for file in files):
        return files
    index = index_images(table_path, image_directory)
    for row, (line, name) in enumerate(names.items()):
        matches = [files[row]] if files[row].is_file() else sorted(index.get(name, ()))
        if len(matches) != 1:
            raise UserError(
                f"line {line} of {table_path} has {column.name}={name}, which matches "
                f"{format_list(matches, 3) or 'no image file'}: check dataset.image_directory"
            )
        files[row] = matches[0]
    return files
