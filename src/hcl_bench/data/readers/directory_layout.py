"""Inferring each file's split and class from a directory tree. Ambiguous trees are rejected."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from hcl_bench.data.readers.split_names import match_split_names, split_identifier
from hcl_bench.data.samples import TEST, TRAIN
from hcl_bench.errors import UserError, format_list

IGNORED_NAMES = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__", "@eadir", "icon\r"}
RESERVED_NAMES = (["test"], ["testing"], ["val"], ["validation"])


class AssignedFile(NamedTuple):
    """A file with its split. `class_name` is None if it is outside the class directories."""

    path: Path
    split: str
    class_name: str | None


def assign_files(root: Path) -> list[AssignedFile]:
    """Return the split and class of every file under `root`.

    Order and Unicode form are platform-independent, although macOS stores accents decomposed.
    """
    files = {
        path: tuple(map(_normalize_name, path.parent.relative_to(root).parts))
        for path in walk_files(root)
    }
    # The directory tree: each top-level directory's nonempty subdirectories.
    tree: dict[str, set[str]] = defaultdict(set)
    for parts in filter(None, files.values()):
        tree[parts[0]].update(parts[1:2])

    if _is_class_first(root, tree):
        return [
            AssignedFile(path, match_split_names(parts[1])[0], parts[0])
            if len(parts) > 1
            else AssignedFile(path, TRAIN, None)
            for path, parts in files.items()
        ]
    splits = _find_split_directories(root, tree)
    assigned = []
    for path, parts in files.items():
        if parts and parts[0] in splits:
            assigned.append(AssignedFile(path, splits[parts[0]], next(iter(parts[1:]), None)))
        else:
            is_class = bool(parts) and TRAIN not in splits.values()
            assigned.append(AssignedFile(path, TRAIN, parts[0] if is_class else None))
    return assigned


def walk_files(directory: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield the files under `directory` in sorted order, except hidden and system files.

    Symbolic links are followed unless they form a cycle through `ancestors`.
    """
    ancestors |= {directory.resolve()}
    for entry in sorted(directory.iterdir(), key=lambda path: _normalize_name(path.name)):
        if entry.name.startswith(".") or entry.name.lower() in IGNORED_NAMES:
            continue
        if not entry.is_dir():
            yield entry
        elif not any(ancestor.is_relative_to(entry.resolve()) for ancestor in ancestors):
            yield from walk_files(entry, ancestors)


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def _is_class_first(root: Path, tree: dict[str, set[str]]) -> bool:
    """Return whether the layout is class/split, as in cat/train and cat/test."""
    if any(TRAIN in match_split_names(top) and children for top, children in tree.items()):
        return False
    matches = {top: list(map(match_split_names, children)) for top, children in tree.items()}
    if not any([TRAIN] in names or [TEST] in names for names in matches.values()):
        return False
    if inconsistent := [top for top, names in matches.items() if set(map(len, names)) != {1}]:
        raise UserError(
            f"in {root}, some classes have a directory for each split, "
            f"but not {format_list(inconsistent)}"
        )
    return True


def _find_split_directories(root: Path, tree: dict[str, set[str]]) -> dict[str, str]:
    """Map each top-level directory that is a split to the name of that split.

    A directory without subdirectories can be a class, even if it is named `train`.
    """
    matches = {top: splits for top in tree if (splits := match_split_names(top))}
    has_train = any(TRAIN in splits and tree[top] for top, splits in matches.items())
    candidates = {top: matches[top] for top in matches if has_train or tree[top] & set(tree)}
    split_names = [split for splits in candidates.values() for split in splits]
    if len(set(split_names)) < len(split_names) or len(split_names) > len(candidates):
        raise UserError(f"ambiguous split directories in {root}: {format_list(candidates)}")
    flat_splits = [
        top for top in matches if top not in candidates and split_identifier(top) in RESERVED_NAMES
    ]
    matched_splits = {split for splits in matches.values() for split in splits}
    is_all_splits = {TRAIN} < matched_splits and len(matches) == len(tree)
    if flat_splits or (is_all_splits and not candidates):
        paths = format_list(root / top for top in flat_splits or matches)
        raise UserError(
            f"class directories are missing in {paths}: "
            "a split needs a directory for each class, and a class cannot be named after a split"
        )
    return {top: splits[0] for top, splits in candidates.items()}
