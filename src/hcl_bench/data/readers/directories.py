"""Reading images or text files from one directory per class."""

from collections import Counter, defaultdict
from pathlib import Path

import numpy as np

from hcl_bench.data.limits import check_size
from hcl_bench.data.readers.directory_layout import AssignedFile, assign_files
from hcl_bench.data.readers.image_files import IMAGE_SUFFIXES, read_images
from hcl_bench.data.samples import SPLITS, TEST, TRAIN, VALIDATION, Source, to_text_array
from hcl_bench.errors import UserError, format_list
from hcl_bench.settings.schema import DatasetSettings, InputSpec

TEXT_SUFFIXES = {".txt", ".text", ".md", ".eml", ""}


def read_class_directories(root: Path, settings: DatasetSettings, spec: InputSpec) -> Source:
    all_files = assign_files(root)
    are_images = _are_images(root, [file.path for file in all_files if file.class_name])
    files_by_reason = defaultdict(list)
    for file in all_files:
        files_by_reason[_get_exclusion_reason(file, are_images)].append(file)
    used_files = files_by_reason.pop(None, [])
    excluded = Counter[str]()
    for reason, files in files_by_reason.items():
        example = f"{files[0].path.relative_to(root)}{', …' * (len(files) > 1)}"
        excluded[f"{reason} ({example})"] = len(files)
    class_names = _get_class_names(root, used_files)
    splits = [file.split for file in used_files]
    if TEST not in splits:
        splits = [TEST if split == VALIDATION else split for split in splits]

    paths, file_digests, frames = [file.path for file in used_files], None, Counter[str]()
    if are_images:
        inputs, file_digests, frames = read_images(paths, root, settings, spec)
    else:
        inputs = _read_texts(paths, root, settings.max_gb)
    labels = np.searchsorted(class_names, [str(file.class_name) for file in used_files])
    split_ids, count = np.array(list(map(SPLITS.index, splits))), len(all_files) + frames.total()
    return Source(class_names, inputs, labels, split_ids, count, excluded + frames, file_digests)


def _are_images(root: Path, paths: list[Path]) -> bool:
    """Return whether `paths` are mainly images, not counting their sidecar text files."""
    image_stems = {path.with_suffix("") for path in paths if path.suffix.lower() in IMAGE_SUFFIXES}
    text_paths = [path for path in paths if path.suffix.lower() in TEXT_SUFFIXES]
    if not image_stems and not text_paths:
        raise UserError(f"{root} has no class directories that contain images or .txt files")
    return len(image_stems) >= sum(path.with_suffix("") not in image_stems for path in text_paths)


def _get_exclusion_reason(file: AssignedFile, are_images: bool) -> str | None:
    if file.class_name is None:
        return "outside the class directories"
    if file.path.suffix.lower() not in (IMAGE_SUFFIXES if are_images else TEXT_SUFFIXES):
        return f"not {'images' if are_images else 'text'}"
    return None if file.path.is_file() else "broken symbolic links"


def _get_class_names(root: Path, used_files: list[AssignedFile]) -> list[str]:
    train_classes = {str(file.class_name) for file in used_files if file.split == TRAIN}
    unmatched = [file.path for file in used_files if file.class_name not in train_classes]
    if unknown := {str(path.parent.relative_to(root)) for path in unmatched}:
        raise UserError(
            f"in {root}, the training split has no class for {format_list(sorted(unknown), 5)}: "
            "each held-out file must be in a directory named after its class"
        )
    return sorted(train_classes)


def _read_texts(paths: list[Path], root: Path, max_gb: float) -> np.ndarray:
    check_size(sum(path.stat().st_size for path in paths), max_gb)
    contents, unreadable = [], []
    for path in paths:
        try:
            contents.append(path.read_text("utf-8-sig"))
        except UnicodeDecodeError:
            unreadable.append(f"{path.relative_to(root)} (not UTF-8: save it as UTF-8)")
    if unreadable:
        raise UserError(f"cannot use {root}: unreadable: {format_list(unreadable, 10)}")
    return to_text_array(contents)
