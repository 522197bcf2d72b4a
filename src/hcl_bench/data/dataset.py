"""Loading a data set and dividing it into training, validation and test splits."""

import hashlib
import json
from collections import Counter
from collections.abc import Collection
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pooch

from hcl_bench.data.groups import find_first_indices, find_groups, find_rarest_labels
from hcl_bench.data.hierarchy import Level, resolve_levels
from hcl_bench.data.lazy_samples import LazySamples
from hcl_bench.data.preprocessing.images import conform_images
from hcl_bench.data.preprocessing.table_encoding import TableEncoding
from hcl_bench.data.preprocessing.tokenization import is_tokenization_changed
from hcl_bench.data.preprocessing.word2vec import NEEDS_UNICODE_RULES
from hcl_bench.data.readers.builtin_images import read_cifar, read_digits, read_mnist_like
from hcl_bench.data.readers.directories import read_class_directories
from hcl_bench.data.readers.newsgroups import read_newsgroups
from hcl_bench.data.readers.npz import read_npz
from hcl_bench.data.sample_counts import SampleCounts
from hcl_bench.data.samples import SPLITS, TRAIN, VALIDATION, Samples, Source, hash_contents
from hcl_bench.data.splitting import gather_in_place, gather_rows, sample_stratified, split_dataset
from hcl_bench.errors import UserError
from hcl_bench.files import compute_digest
from hcl_bench.settings.schema import DatasetSettings, InputSpec, Settings

TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".txt")


@dataclass(frozen=True)
class Dataset:
    """Raw samples in three splits, with their classes and coarse levels."""

    settings: DatasetSettings
    data_dir: Path
    class_names: list[str]
    levels: tuple[Level, ...]
    train: Samples
    validation: Samples
    test: Samples
    total_count: int
    excluded: Counter[str]  # by reason
    notes: tuple[str, ...]
    spec: InputSpec
    table: TableEncoding | None = None
    can_redraw_validation: bool = True  # false if the source or the initial weights fix it
    has_subjects: bool = False  # whether the source gave groups, beyond those of duplicates
    columns: tuple[str, ...] = ()  # as in `Source`

    @property
    def name(self) -> str:
        return self.settings.path.stem if self.settings.path else self.settings.name

    @property
    def splits(self) -> dict[str, Samples]:
        return dict(zip(SPLITS, (self.train, self.validation, self.test), strict=True))

    @property
    def sample_counts(self) -> SampleCounts:
        class_count = len(self.class_names)
        used = {
            name: np.bincount(split.labels, minlength=class_count).tolist()
            for name, split in self.splits.items()
        }
        return SampleCounts(self.total_count, used, dict(self.excluded), self.notes)

    @property
    def is_given(self) -> bool:
        """Whether the samples come from Python and reach the model without preprocessing."""
        return isinstance(self.train.inputs, LazySamples)

    @property
    def is_text(self) -> bool:
        return not self.is_given and self.train.inputs.dtype == object

    @property
    def uses_word2vec(self) -> bool:
        return self.is_text and not self.spec.tokenizer

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The model's input shape for one sample: (C, H, W), (D,), or () if it is not fixed."""
        if self.is_given or self.is_text:
            return (self.settings.word2vec.dimensions,) * self.uses_word2vec
        *spatial_shape, channels = self.train.inputs.shape[1:]
        image_size = self.settings.image_size or self.spec.image_size
        return (channels, *(image_size or size for size in spatial_shape))

    def get_pool_strata(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the stratum and the group of each training sample, then each validation sample."""
        labels = np.concatenate([self.train.labels, self.validation.labels])
        groups = np.concatenate([self.train.groups, self.validation.groups])
        return find_rarest_labels(labels, groups) if self.has_subjects else labels, groups

    def exclude_pretraining_samples(self, trained_on: np.ndarray) -> "Dataset":
        """Return a copy that holds out no group with a sample whose digest is in `trained_on`.

        Unless the source defines it, the validation split is refilled from the training split.
        """

        def find_overlap(split: Samples, digests: np.ndarray) -> np.ndarray:
            return np.isin(split.groups, split.groups[np.isin(split.digests, digests).any(axis=1)])

        pretraining_digests = np.setdiff1d(trained_on, self.train.digests)
        train_overlap = find_overlap(self.train, trained_on)
        validation_overlap = find_overlap(self.validation, pretraining_digests)
        is_overlap = np.concatenate([train_overlap, validation_overlap])
        train, validation = self.train, self.validation[np.flatnonzero(~validation_overlap)]
        if self.can_redraw_validation and validation_overlap.any():
            train, validation = self._refill_validation(is_overlap)
        test = self.test[np.flatnonzero(~find_overlap(self.test, pretraining_digests))]
        if not validation or not test:
            name = "test" if validation else "validation"
            raise UserError(f"weights were trained on every {name} sample of {self.name}")
        overlap_count = self.sample_counts.used_count - len(train) - len(validation) - len(test)
        overlap = Counter({"held out, but the initial weights were trained on them": overlap_count})
        dataset = replace(self, train=train, validation=validation, test=test)
        can_redraw = self.can_redraw_validation and not is_overlap.any()
        return replace(dataset, excluded=self.excluded + overlap, can_redraw_validation=can_redraw)

    def _refill_validation(self, is_overlap: np.ndarray) -> tuple[Samples, Samples]:
        """Swap the validation groups in the mask `is_overlap` for training groups outside it."""
        (strata, groups), seed = self.get_pool_strata(), self.settings.split_seed
        is_train = np.arange(len(groups)) < len(self.train)
        is_first = find_first_indices(groups) == np.arange(len(groups))
        is_candidate = is_first & is_train & ~is_overlap
        candidates = np.random.default_rng(seed).permutation(np.flatnonzero(is_candidate))
        is_removed = is_overlap & ~is_train
        deficits = Counter(strata[is_first & is_removed])
        size, surpluses = deficits.total(), np.empty(len(candidates), int)
        for index, stratum in enumerate(strata[candidates]):
            deficits[stratum] -= 1
            surpluses[index] = -deficits[stratum]
        # Two draws differ by up to one group per class. More would skew the class proportions.
        order = np.argsort(surpluses, kind="stable")[: min(size, (surpluses <= 1).sum())]
        is_added = np.isin(groups, groups[candidates[order]])
        # The training split regains as many samples as it loses, so `train_size` still holds.
        removed_rows = np.flatnonzero(is_removed)
        is_validation = is_added | ~(is_train | is_removed)
        is_train &= ~is_added
        regained = sample_stratified(strata[removed_rows], int(is_added.sum()), seed)
        is_train[removed_rows[regained]] = True
        return self._select_pool(TRAIN, is_train), self._select_pool(VALIDATION, is_validation)

    def _select_pool(self, split: str, mask: np.ndarray) -> Samples:
        """Return the samples in `mask`, which covers the training and the validation split."""
        pairs = zip(vars(self.train).values(), vars(self.validation).values(), strict=True)
        return Samples(*(gather_rows(*pair, np.flatnonzero(mask), split) for pair in pairs))

    @cached_property
    def fingerprint(self) -> str:
        """A digest of all samples and labels. It omits the path, so moved data keeps its runs."""
        names = [self.class_names, [asdict(level) for level in self.levels]]
        return compute_digest([self._content_digests[-1], names])

    def compute_training_fingerprint(self, levels: Collection[str]) -> str:
        """Return a digest of the data that a run with heads on the coarse `levels` depends on."""
        _, up_to_validation, up_to_test = self._content_digests
        reads_test_text = self.uses_word2vec and self.settings.word2vec.fit_on == "all"
        content = up_to_test if reads_test_text else up_to_validation
        target_levels = [asdict(level) for level in self.levels if level.name in levels]
        return compute_digest([content, self.class_names, target_levels])

    @cached_property
    def _content_digests(self) -> list[str]:
        """Cumulative digests of the training, validation and test splits, in that order."""
        hasher, digests = hashlib.sha256(), []
        for split in self.splits.values():
            if self.is_text:
                hasher.update(json.dumps(split.inputs.tolist()).encode())
                # Format 1 tokenized these scripts differently, so its runs must not be reused.
                hasher.update(b"1" * any(map(NEEDS_UNICODE_RULES.search, split.inputs)))
                if tokenizer := self.spec.tokenizer:
                    hasher.update(b"2" * is_tokenization_changed(split.inputs, tokenizer))
            else:
                hasher.update((split.digests if self.is_given else split.inputs).data)
            hasher.update(split.labels.data)
            if self.has_subjects:  # groups decide the redrawn splits and the interval's units
                hasher.update(find_first_indices(split.groups).data)
            digests.append(hasher.hexdigest())
        return digests


def load_dataset(
    settings: Settings, spec: InputSpec | None = None, source: Source | None = None
) -> Dataset:
    """Read and split the data set that `settings` describes.

    `spec` is a pretrained model's input format. `source` replaces the reader with data from Python.
    """
    options, spec = settings.dataset, spec or InputSpec()
    data_dir = settings.data_dir or Path(pooch.os_cache("hcl_bench"))
    source = source or _read_source(options, data_dir, spec)
    levels = resolve_levels(options.hierarchy, source.class_names)

    digests, are_vectors = _hash_samples(source)
    groups = find_groups(source, digests, are_vectors)
    # Equal feature vectors can be distinct samples, so a predefined split keeps them.
    rows, excluded = split_dataset(source, groups, None if are_vectors else digests, settings)
    notes = source.notes
    if duplicate_count := int(np.isin(digests[rows["test"]], digests[rows["train"]]).sum()):
        notes += (f"{duplicate_count:,} test samples equal a training sample and are not excluded",)

    table, inputs = None, list[Any]()
    if isinstance(source.inputs, LazySamples):
        inputs = [source.inputs.select_split(split, indices) for split, indices in rows.items()]
    elif isinstance(source.inputs, np.ndarray):
        arrays = gather_in_place(source.inputs, list(rows.values()))
        inputs = conform_images(arrays, options, spec.interpolation)
    else:
        table = TableEncoding.fit(source.inputs.iloc[rows["train"]], options.max_gb, len(digests))
        inputs = [table.encode(source.inputs.iloc[indices]) for indices in rows.values()]

    original_digests = digests if source.file_digests is None else source.file_digests
    splits: dict[str, Any] = {}
    for array, (split, indices) in zip(inputs, rows.items(), strict=True):
        is_resized = isinstance(array, np.ndarray) and array.shape[1:] != source.inputs.shape[1:]
        input_digests = hash_contents(array) if is_resized else digests[indices]
        digest_pairs = np.stack([input_digests, original_digests[indices]], axis=1)
        splits[split] = Samples(array, source.labels[indices], digest_pairs, groups[indices])
    return Dataset(
        options,
        data_dir,
        source.class_names,
        levels,
        **splits,
        total_count=source.total_count,
        excluded=source.excluded + excluded,
        notes=notes,
        spec=spec,
        table=table,
        columns=source.columns,
        can_redraw_validation=SPLITS.index(VALIDATION) not in source.splits,
        has_subjects=source.has_subjects,
    )


def _hash_samples(source: Source) -> tuple[np.ndarray, bool]:
    """Return each sample's digest, and whether the samples are feature vectors."""
    inputs = source.inputs
    if isinstance(inputs, LazySamples):
        return inputs.digests, inputs.are_vectors
    if isinstance(inputs, np.ndarray):
        return hash_contents(inputs), inputs.ndim == 2
    return hash_contents(map(repr, inputs.itertuples(index=False, name=None))), True


def _read_source(options: DatasetSettings, data_dir: Path, spec: InputSpec) -> Source:
    if path := options.path:
        if not path.exists():
            raise UserError(f"dataset.path is {path}, which does not exist")
        if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
            raise UserError(f"{path} is a workbook: save its sheet as CSV UTF-8")
        if path.is_file() and path.suffix.lower() in TABLE_SUFFIXES:
            from hcl_bench.data.readers.tables import read_table  # slow pandas import

            return read_table(path, options, spec)
        if path.is_dir():
            return read_class_directories(path, options, spec)
        return read_npz(path, options.max_gb)
    if options.name == "digits":
        return read_digits()
    if options.name == "20newsgroups":
        return read_newsgroups(options, data_dir)
    reader = read_cifar if options.name.startswith("cifar") else read_mnist_like
    return reader(options.name, data_dir, options.mirror)
