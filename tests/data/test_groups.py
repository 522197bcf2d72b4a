"""Subjects and duplicates stay in one split."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from torch import nn

from hcl_bench.cli.config import load_settings
from hcl_bench.data.dataset import load_dataset
from hcl_bench.data.readers.python_datasets import read_python_datasets
from hcl_bench.data.replicates import draw_replicate_rows
from hcl_bench.data.samples import Source
from hcl_bench.errors import UserError

RNG = np.random.default_rng(0)
SUBJECTS = np.repeat(RNG.permutation(40), 5)
LABELS = SUBJECTS % 2
VECTORS = RNG.normal(size=(200, 2)).astype(np.float32)
TABLE = pd.DataFrame({"a": VECTORS[:, 0], "b": VECTORS[:, 1], "label": LABELS})


def load_table(table, *overrides):
    table.to_csv("table.csv", index=False)
    table_overrides = "dataset=custom", "dataset.path=table.csv", "dataset.label_column=label"
    return load_dataset(load_settings(*table_overrides, *overrides))


def load_source(source):
    return load_dataset(load_settings("dataset=custom", "dataset.path=unused"), source=source)


def make_source(vectors=VECTORS, labels=LABELS, groups=None, splits=None):
    splits = np.zeros(len(labels), int) if splits is None else splits
    names = [str(label) for label in np.unique(labels)]
    return Source(names, vectors.copy(), labels, splits, len(labels), groups=groups)


def make_lazy_source(vectors):
    return read_python_datasets({"train": (vectors, LABELS)}, lambda count: nn.Linear(2, count))


def get_subjects(split):
    return {SUBJECTS[VECTORS[:, 0] == value][0] for value in split.inputs[:, 0]}


def count_groups(dataset):
    return [len(set(split.groups)) for split in dataset.splits.values()]


@pytest.mark.parametrize(
    ("name", "prefix"), [("patient_id", "P"), ("subject", ""), ("lesionID", ""), ("user", "u")]
)
def test_repeating_id_is_group_and_not_feature(name, prefix):
    dataset = load_table(TABLE.assign(**{name: [f"{prefix}{n}" for n in SUBJECTS]}))
    subjects = [get_subjects(split) for split in dataset.splits.values()]
    assert list(map(len, subjects)) == count_groups(dataset) == [29, 3, 8]
    assert not any(first & second for first, second in combinations(subjects, 2))
    assert dataset.input_shape == (2,)
    groups = np.concatenate([dataset.train.groups, dataset.validation.groups])
    train_rows, validation_rows = draw_replicate_rows(dataset, 1)
    assert len(validation_rows) == 15
    assert not set(groups[train_rows]) & set(groups[validation_rows])


def test_repeating_id_groups_text_table():
    posts = [f"this is the post number {n}" for n in range(200)]
    table = pd.DataFrame({"author": SUBJECTS, "post": posts, "class_id": LABELS, "label": LABELS})
    assert count_groups(load_table(table)) == [29, 3, 8]


def test_group_column_none_ignores_repeating_id():
    dataset = load_table(TABLE.assign(user=SUBJECTS), "dataset.group_column=none")
    assert dataset.fingerprint == load_table(TABLE).fingerprint


def test_email_subjects_are_text():
    subjects = [f"Re: the offer {n % 150}" for n in range(200)]
    assert load_table(pd.DataFrame({"subject": subjects, "label": LABELS})).is_text


def test_categorical_columns_stay_features():
    rows = np.arange(200)
    table = TABLE.assign(
        store_type=np.array(list("xyz"))[rows % 3],
        zip=10_000 + rows % 41,
        subject=np.array(["art", "math", "music"])[rows % 3],
        patient_age=20 + rows % 37,
    )
    dataset = load_table(table)
    assert (dataset.input_shape, count_groups(dataset)) == ((10,), [144, 16, 40])


@pytest.mark.parametrize(
    ("columns", "name"),
    [
        ({"site_id": np.arange(200) % 6}, "site_id"),
        ({"mouse": [f"m{n}" for n in SUBJECTS]}, "mouse"),
        ({"mouse": SUBJECTS}, "mouse"),
        ({"user_id": SUBJECTS, "item_id": np.arange(200) % 31}, "user_id"),
    ],
)
def test_ambiguous_id_is_rejected_until_a_setting_decides(columns, name):
    table = TABLE.assign(**columns)
    with pytest.raises(UserError, match=rf"{name}.*dataset\.group_column"):
        load_table(table)
    grouped = load_table(table, f"dataset.group_column={name}")
    assert (grouped.input_shape, sum(count_groups(grouped))) == ((2,), table[name].nunique())
    assert sum(count_groups(load_table(table, f"dataset.columns=[a,{','.join(columns)}]"))) == 200


def test_subject_in_two_predefined_splits_is_excluded_or_rejected():
    dataset = load_source(make_source(groups=SUBJECTS, splits=2 * (np.arange(200) >= 152)))
    assert dataset.excluded == {"in test whose group is in an earlier split": 3}
    with pytest.raises(UserError, match=r"all 40 samples of split=test .*dataset\.group_column"):
        load_source(make_source(groups=SUBJECTS, splits=2 * (np.arange(200) % 5 == 0)))


def test_subjects_with_several_labels_are_stratified_by_rarest_label():
    labels = ((SUBJECTS < 5) & (np.arange(200) % 5 == 4)).astype(np.int64)
    dataset = load_source(make_source(labels=labels, groups=SUBJECTS))
    assert [split.labels.sum() for split in dataset.splits.values()] == [3, 1, 1]
    every_class = make_source(labels=np.arange(200) % 10, groups=np.arange(200) // 20)
    assert count_groups(load_source(every_class)) == [7, 1, 2]


def test_fingerprint_depends_on_grouping_but_not_on_ids():
    def get_fingerprint(groups):
        splits = np.repeat([0, 1, 2], [100, 50, 50])
        return load_source(make_source(groups=groups, splits=splits)).fingerprint

    assert get_fingerprint(None) == get_fingerprint(np.arange(200))
    assert get_fingerprint(SUBJECTS) == get_fingerprint(99 - SUBJECTS) != get_fingerprint(None)
    merged_test = np.where(np.arange(200) >= 190, 99, SUBJECTS)
    assert get_fingerprint(merged_test) != get_fingerprint(SUBJECTS)


def test_duplicate_rows_stay_in_one_split():
    vectors = VECTORS[SUBJECTS]
    for dataset in (
        load_table(TABLE.assign(a=vectors[:, 0], b=vectors[:, 1])),
        load_source(make_source(vectors)),
        load_source(make_lazy_source(vectors)),
        load_source(make_source(vectors, groups=np.arange(200))),
    ):
        digests = [set(split.digests[:, 0]) for split in dataset.splits.values()]
        assert list(map(len, digests)) == count_groups(dataset) == [29, 3, 8]


def test_equal_rows_of_low_cardinality_features_are_distinct_samples():
    vectors = np.random.default_rng(0).integers(4, size=(200, 3)).astype(np.float32)
    assert count_groups(load_source(make_source(vectors))) == [144, 16, 40]


@pytest.mark.parametrize("is_lazy", [False, True])
def test_validation_is_drawn_from_subjects_outside_pretraining(is_lazy):
    source = make_lazy_source(VECTORS) if is_lazy else make_source()
    dataset = load_source(replace(source, groups=SUBJECTS))
    pool = np.concatenate([dataset.train.digests, dataset.validation.digests])
    train_rows, validation_rows = draw_replicate_rows(dataset, 1)
    tuned = dataset.exclude_pretraining_samples(pool[train_rows[::5]].ravel())
    assert set(tuned.validation.digests.flat) == set(pool[validation_rows].flat)
    assert set(tuned.validation.digests.flat) != set(dataset.validation.digests.flat)
    assert (len(tuned.train), tuned.excluded, tuned.can_redraw_validation) == (145, {}, False)
    inputs = tuned.validation.inputs
    rows = inputs.rows if is_lazy else [list(VECTORS[:, 0]).index(x) for x in inputs[:, 0]]
    assert np.array_equal(LABELS[rows], tuned.validation.labels)


def test_pretraining_on_fixed_split_or_other_data_keeps_splits():
    dataset = load_source(make_source())
    same = dataset.exclude_pretraining_samples(dataset.train.digests.ravel())
    other = dataset.exclude_pretraining_samples(np.array([1, 2]))
    assert same.fingerprint == other.fingerprint == dataset.fingerprint
    assert (same.can_redraw_validation, other.can_redraw_validation) == (False, True)


def test_train_size_holds_in_every_replicate_of_grouped_data():
    dataset = load_table(TABLE.assign(user=SUBJECTS), "train_size=30")
    assert (len(dataset.train), count_groups(dataset)) == (30, [6, 3, 8])
    for seed in range(3):
        assert list(map(len, draw_replicate_rows(dataset, seed))) == [30, 15]


def test_integers_that_determine_label_by_order_stay_features():
    assert load_table(TABLE.assign(age=SUBJECTS, label=SUBJECTS // 20)).input_shape == (3,)
