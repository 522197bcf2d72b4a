"""Seeded, stratified splits that keep each group of samples in one split."""

from bisect import bisect_left
from collections import Counter
from typing import Any

import numpy as np

from hcl_bench.data.groups import find_rarest_labels
from hcl_bench.data.lazy_samples import LazySamples
from hcl_bench.data.sample_counts import SUBSET_REASON
from hcl_bench.data.samples import SPLITS, TEST, TRAIN, UNLABELED, VALIDATION, Source
from hcl_bench.errors import UserError, format_list
from hcl_bench.settings.schema import Settings

BYTE_CHUNK_SIZE = 2**24
MIN_TEST_SUBJECTS = 2  # for a variance between subjects
GROUP_ADVICE = "set dataset.group_column to another column or none, or change groups= in compare"


def split_dataset(
    source: Source, groups: np.ndarray, digests: np.ndarray | None, settings: Settings
) -> tuple[dict[str, np.ndarray], Counter[str]]:
    """Return the rows of `source` for each split, and the excluded sample counts by reason.

    No group is divided. A predefined split loses the samples whose subject or digest occurs in
    an earlier split.
    """
    options, seed, labels = settings.dataset, settings.dataset.split_seed, source.labels
    is_labeled, class_count = labels != UNLABELED, len(source.class_names)
    if settings.train_size is not None and settings.train_size < 2 * class_count:
        raise UserError(
            f"train_size is {settings.train_size}, but must be at least {2 * class_count}: "
            "two samples per class"
        )
    rows = {s: np.flatnonzero((source.splits == i) & is_labeled) for i, s in enumerate(SPLITS)}
    excluded = Counter({"without a label": int((~is_labeled).sum())})
    missing_splits = [split for split in (TEST, VALIDATION) if not len(rows[split])]

    def exclude_overlap(ids: np.ndarray, reason: str, cause: str) -> None:
        for split, earlier_splits in ((VALIDATION, [TRAIN]), (TEST, [TRAIN, VALIDATION])):
            earlier_rows = np.concatenate([rows[name] for name in earlier_splits])
            is_overlap = np.isin(ids[rows[split]], ids[earlier_rows])
            if len(is_overlap) and is_overlap.all():
                raise UserError(f"all {len(is_overlap)} samples of split={split} {cause}")
            excluded[f"in {split} {reason} an earlier split"] += int(is_overlap.sum())
            rows[split] = rows[split][~is_overlap]

    if source.groups is not None:
        cause = f"belong to groups of an earlier split: {GROUP_ADVICE}"
        exclude_overlap(source.groups, "whose group is in", cause)
    if options.name == "custom":  # official splits are never deduplicated
        if digests is not None:
            exclude_overlap(digests, "that duplicate", "duplicate training or validation samples")
        _check_classes(source, rows[TRAIN], groups, min_count=1 + len(missing_splits))

    def create_split(split: str, fraction: float) -> None:
        if split not in missing_splits:
            return
        pool, strata, min_size = rows[TRAIN], labels, class_count
        if source.has_subjects:
            strata = labels.copy()
            strata[pool] = find_rarest_labels(labels[pool], groups[pool])
            min_size = max(len(np.unique(strata[pool])), MIN_TEST_SUBJECTS * (split == TEST))
        rows[TRAIN], rows[split] = hold_out(pool, strata, groups, fraction, seed, min_size)
        if not len(rows[split]) or len(np.setdiff1d(labels[pool], labels[rows[TRAIN]])):
            raise UserError(
                f"{len(np.unique(groups[pool]))} groups are too few to hold out a {split} split "
                f"and train on every class: {GROUP_ADVICE}"
            )

    def subsample_split(split: str, size: int | None) -> None:
        if size is not None and size < len(rows[split]):
            excluded[SUBSET_REASON.format(split)] += len(rows[split]) - size
            if split == TRAIN and source.has_subjects:
                rows[split] = _select_whole_groups(rows[split], labels, groups, size, seed)
            rows[split] = rows[split][sample_stratified(labels[rows[split]], size, seed)]

    create_split(TEST, options.test_fraction)
    if settings.train_size_includes_validation:
        subsample_split(TRAIN, settings.train_size)
    create_split(VALIDATION, options.val_fraction)
    subsample_split(TRAIN, settings.train_size)
    subsample_split(TEST, settings.test_size)
    return rows, +excluded


def hold_out(
    rows: np.ndarray,
    labels: np.ndarray,
    groups: np.ndarray,
    fraction: float,
    seed: int,
    min_size: int = 0,
) -> tuple[np.ndarray, np.ndarray]:
    """Split `rows` into (remaining, held out), holding out about `fraction` of the groups.

    At least `min_size` groups are requested, and each class keeps one in the remaining rows.
    """
    representatives = rows[np.sort(np.unique(groups[rows], return_index=True)[1])]
    size = max(min_size, round(fraction * len(representatives)))
    selected = sample_stratified(labels[representatives], size, seed, min_per_class=1, reserved=1)
    is_held_out = np.isin(groups[rows], groups[representatives[selected]])
    return rows[~is_held_out], rows[is_held_out]


def sample_stratified(
    labels: np.ndarray, size: int, seed: int, min_per_class: int = 2, reserved: int = 0
) -> np.ndarray:
    """Return up to `size` sorted indices with the class proportions of `labels`.

    The first `min_per_class` samples of each class have priority, and the last
    `reserved` of each class are never selected.
    """
    shuffled = np.random.default_rng(seed).permutation(len(labels))
    order = np.argsort(labels[shuffled], kind="stable")
    class_sizes = np.bincount(labels)
    sorted_labels = labels[shuffled][order]
    rank = np.empty(len(labels))  # each sample's index within its class
    rank[order] = np.arange(len(labels)) - (class_sizes.cumsum() - class_sizes)[sorted_labels]
    sizes = class_sizes[labels[shuffled]]

    priority = np.where(rank < min_per_class, rank - min_per_class, (rank + 0.5) / sizes)
    is_selectable = rank < sizes - reserved
    selected = np.argsort(priority[is_selectable], kind="stable")[:size]
    return np.sort(shuffled[is_selectable][selected])


def gather_in_place(array: np.ndarray, parts: list[np.ndarray]) -> list[np.ndarray]:
    """Reorder `array` in place and return `array[rows]` for each of `parts` as a view.

    Unlike indexing, this never holds a second copy of the data.
    """
    order, flat = np.concatenate(parts), array.reshape(len(array), -1)
    column_count = max(1, BYTE_CHUNK_SIZE // (len(array) * array.itemsize))
    for start in range(0, flat.shape[1], column_count):
        flat[: len(order), start : start + column_count] = flat[order, start : start + column_count]
    gathered = flat[: len(order)].reshape(-1, *array.shape[1:])
    return np.split(gathered, np.cumsum([len(rows) for rows in parts])[:-1])


def gather_rows(train: Any, validation: Any, rows: np.ndarray, split: str = TRAIN) -> Any:
    """Return the sorted `rows` of two arrays' concatenation, without building it.

    `LazySamples` are returned with the transforms of `split`.
    """
    if isinstance(train, LazySamples):
        return train.select_split(split, gather_rows(train.rows, validation.rows, rows))
    train_count = int(np.searchsorted(rows, len(train)))
    gathered = np.empty((len(rows), *train.shape[1:]), train.dtype)
    # The default mode, "raise", would buffer a second copy of the output.
    train.take(rows[:train_count], axis=0, out=gathered[:train_count], mode="clip")
    gathered[train_count:] = validation[rows[train_count:] - len(train)]
    return gathered


def _select_whole_groups(
    rows: np.ndarray, labels: np.ndarray, groups: np.ndarray, size: int, seed: int
) -> np.ndarray:
    """Return the `rows` of the fewest groups that have `size` samples and every class.

    A redrawn validation split swaps groups, so partial groups would change both splits' sizes.
    """
    class_count = len(np.unique(labels[rows]))

    def is_sufficient(group_count: int) -> bool:
        selected = hold_out(rows, labels, groups, 0, seed, group_count)[1]
        return len(selected) >= size and len(np.unique(labels[selected])) == class_count

    count = bisect_left(range(len(rows)), True, lo=2 * class_count, key=is_sufficient)
    return hold_out(rows, labels, groups, 0, seed, count)[1] if is_sufficient(count) else rows


def _check_classes(source: Source, rows: np.ndarray, groups: np.ndarray, min_count: int) -> None:
    """Require two classes, and `min_count` distinct samples of each class in `rows`.

    A class needs one sample for training and one for each split that is held out of it.
    """
    names = source.class_names
    if len(names) < 2:
        raise UserError(f"the data needs at least two classes, got {len(names)}")
    distinct_labels, _ = np.unique([source.labels[rows], groups[rows]], axis=1)
    counts = np.bincount(distinct_labels, minlength=len(names))
    if rare_classes := [f"{names[i]} ({counts[i]})" for i in np.flatnonzero(counts < min_count)]:
        unit = f"groups ({GROUP_ADVICE})" if source.has_subjects else "samples"
        raise UserError(
            f"each class needs at least {min_count} distinct training {unit}: "
            f"{format_list(rare_classes)}"
        )
