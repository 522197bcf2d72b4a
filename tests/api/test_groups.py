import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from hcl_bench import compare
from hcl_bench.errors import UserError
from hcl_bench.study import runner

DATA = np.arange(24.0).reshape(6, 4), np.arange(6) % 2


def get_source_groups(monkeypatch, *splits, **options):
    sources = []
    monkeypatch.setattr(runner, "run_study", lambda _, source: sources.append(source) or [])
    compare(nn.Linear(4, 2), *splits, **options, dry_run=True)
    return sources[0].groups.tolist()


@pytest.mark.parametrize(
    "groups",
    [
        list("bbaacb"),
        torch.tensor([7, 7, 3, 3, 5, 7]),
        list(torch.tensor([7, 7, 3, 3, 5, 7])),
        pd.Series(list("bbaacb"), index=range(6, 0, -1), dtype="category"),
        [("a", 1), ("a", 1), 1, 1, "1", ("a", 1)],
    ],
)
def test_equal_ids_of_any_hashable_type_form_one_group(monkeypatch, groups):
    assert get_source_groups(monkeypatch, DATA, groups=groups) == [0, 0, 1, 1, 2, 0]


def test_ids_are_matched_across_splits(monkeypatch):
    groups = {"test": list("ddeeaa"), "train": list("aabbcc"), "validation": None}
    actual = get_source_groups(monkeypatch, DATA, DATA, validation=DATA, groups=groups)
    assert actual == [0, 0, 1, 1, 2, 2, *range(3, 9), 9, 9, 10, 10, 0, 0]


@pytest.mark.parametrize(
    ("splits", "groups", "message"),
    [
        ((DATA,), [1, 2], "one id for each of train's 6 samples"),
        ((DATA,), [1, 1, 2, 2, 3, np.nan], "missing or unhashable id in train: nan"),
        ((DATA, DATA), range(6), "a dict with the keys train, test"),
    ],
)
def test_invalid_groups_are_rejected(monkeypatch, splits, groups, message):
    with pytest.raises(UserError, match=message):
        get_source_groups(monkeypatch, *splits, groups=groups)
