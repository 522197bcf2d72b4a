import numpy as np
import pandas as pd
import pytest
import torch
from support import make_results_with_predictions

from hcl_bench import compare_predictions
from hcl_bench.errors import UserError
from hcl_bench.report.building import Report

ACCURACIES = {"hcl": [0.83, 0.85, 0.84, 0.86], "baseline": 0.8, "dsn": [0.7, 0.9, 0.75, 0.85]}
RESULTS = {name: make_results_with_predictions(name, value) for name, value in ACCURACIES.items()}
LABELS = RESULTS["hcl"][0].get_classes()[0]
PREDICTIONS = {name: np.array([r.get_classes()[1] for r in rs]) for name, rs in RESULTS.items()}


@pytest.mark.parametrize(
    "convert", [np.asarray, torch.as_tensor, lambda a: np.array(list("abcd"))[a].tolist()]
)
def test_table_equals_that_of_a_study(convert):
    predictions = {name: list(map(convert, rows)) for name, rows in PREDICTIONS.items()}
    table = compare_predictions(predictions, convert(LABELS))
    expected = Report([r for results in RESULTS.values() for r in results]).frames["table"]
    assert table["verdict"].tolist() == ["", "better", "undecided"]
    columns = ["variant", "mean", "std", "difference", "ci_low", "ci_high", "verdict", "p_value"]
    pd.testing.assert_frame_equal(table[columns], expected[columns])


def test_repeating_each_sample_within_its_group_does_not_narrow_the_interval():
    repeated = {name: rows.repeat(5, axis=1) for name, rows in PREDICTIONS.items()}
    groups = [f"subject{index // 5}" for index in range(5 * len(LABELS))]
    table = compare_predictions(repeated, LABELS.repeat(5), groups=groups)
    pd.testing.assert_frame_equal(table, compare_predictions(PREDICTIONS, LABELS))


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (PREDICTIONS["hcl"][0], {}, r"shape \(2000,\), but must be \(seeds, 2000\)"),
        (PREDICTIONS["hcl"][:2], {}, "same seeds, but baseline has 4, mine has 2"),
        (PREDICTIONS["hcl"] / 7, {}, "fractional values"),
        (PREDICTIONS["hcl"] * np.nan, {}, "missing values"),
        (PREDICTIONS["hcl"].astype(str), {}, "none of the classes"),
        (PREDICTIONS["hcl"], {"groups": [1, 2]}, r"groups has shape \(2,\)"),
        (PREDICTIONS["hcl"], {"reference": "other"}, "reference is"),
    ],
)
def test_invalid_argument_is_named(rows, options, message):
    with pytest.raises(UserError, match=message):
        compare_predictions({"baseline": PREDICTIONS["baseline"], "mine": rows}, LABELS, **options)
