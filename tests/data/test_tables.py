from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from support import PINNED, get_run_directory, run_tiny_study

from hcl_bench import load_run
from hcl_bench.cli.config import load_settings
from hcl_bench.data.dataset import load_dataset
from hcl_bench.data.preprocessing.table_encoding import TableEncoding
from hcl_bench.data.readers.table_cells import read_cells
from hcl_bench.errors import UserError
from hcl_bench.settings.schema import InputSpec

TABLE_OVERRIDES = ("dataset=custom", "dataset.path=table.csv", "dataset.label_column=kind")
ROWS = np.arange(60)
TABLE = pd.DataFrame(
    {
        "size": np.where(ROWS % 10 == 3, np.nan, ROWS % 2 * 5 + ROWS * 7 % 11 / 4),
        "color": np.array(["red", "grün", ""])[ROWS % 3],
        "kind": np.array(["NA", "None"])[ROWS % 2],
    }
)


def load_table(*overrides):
    return load_dataset(load_settings(*TABLE_OVERRIDES, *overrides))


@pytest.mark.parametrize(
    "save",
    [
        lambda table: table.to_csv(
            "table.csv", index=False, encoding="utf-8-sig", lineterminator="\r\n"
        ),
        lambda table: table.to_csv("table.csv", index=False, sep=";", decimal=","),
        lambda table: table.to_csv("table.csv", index=False, sep="\t", quoting=1, na_rep="#N/A"),
        lambda table: table.to_csv("table.csv"),
        lambda table: table.assign(id=ROWS * 1.0).iloc[:, ::-1].to_csv("table.csv", index=False),
        lambda table: table.assign(
            PassengerId=ROWS * 37 % 61, name=[f"n{n}" for n in ROWS], n=ROWS
        ).to_csv("table.csv", index=False),
        lambda table: Path("table.csv").write_text(
            "sep=,\n"
            + table.to_csv(index=False).replace(",", " , ").replace("\n", ",,\n")
            + ",,,,\n\n",
            "utf-8",
        ),
    ],
)
def test_spreadsheet_export_formats_have_same_fingerprint(save):
    TABLE.to_csv("table.csv", index=False)
    clean = load_table()
    save(TABLE)
    assert (load_table().fingerprint, clean.class_names) == (clean.fingerprint, ["NA", "None"])
    assert clean.notes[:2] == ("numbers: size", "categories: color")


def test_table_encoding_is_fitted_on_training_split_and_stored_with_run():
    split = np.where(ROWS < 40, "train", "test")
    table = TABLE.assign(split=split, color=TABLE["color"].where(ROWS < 50, "blue"))
    table.assign(size=table["size"].where(ROWS < 58, 1e6)).to_csv("table.csv", index=False)
    dataset = load_table()
    assert (len(dataset.test), dataset.table.categories) == (20, {"color": ["", "grün", "red"]})
    observed_values = dataset.train.inputs[dataset.train.inputs[:, 1] == 0, 0]
    assert set(dataset.train.inputs[dataset.train.inputs[:, 1] == 1, 0]) == {
        np.median(observed_values)
    }
    (result,) = run_tiny_study(
        *TABLE_OVERRIDES, *PINNED, "model=mlp", "variants=[hcl]", "epochs=40", "batch_size=8"
    )
    assert load_run(get_run_directory(result)).predict(table[:2]) == ["NA", "None"]


def test_image_path_column_is_read_as_images():
    Path("in").mkdir()
    for row in ROWS:
        Image.new("L", (5, 5), int(row)).save(f"in/{row}.png")
    labels = TABLE["kind"].where(ROWS > 0, "")
    pd.DataFrame({"file": [f"in\\{row}.png" for row in ROWS], "kind": labels}).to_csv("table.csv")
    dataset = load_table()
    assert np.array_equal(dataset.test.inputs[:, 0, 0, 0] % 2, dataset.test.labels)
    assert dataset.sample_counts.excluded == {"without a label": 1}


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (lambda table: table.to_csv(index=False).encode("cp1252"), "not UTF-8"),
        (
            lambda table: table.to_csv(index=False).replace("kind", "Kind"),
            "first line of .*: size, color, Kind",
        ),
        (
            lambda table: table.to_csv(index=False).replace("color", "kind"),
            "two columns named kind",
        ),
        (
            lambda table: table.to_csv(index=False).replace("0.0,red", "12 cm,red", 1),
            "line 2 has 12 cm",
        ),
        (
            lambda table: table.assign(size=[f"1,{n:03}" for n in ROWS * 7 % 50]).to_csv(),
            "thousands",
        ),
        (lambda table: table.to_csv(index=False) + "1,2,3,4\n", "Expected 3 fields in line 62"),
        (
            lambda table: table.assign(post=[f"a b c d e f {n}" for n in ROWS]).to_csv(),
            "dataset.columns",
        ),
        (
            lambda table: table.assign(size=["850", "1.200", "56.325"] * 20).to_csv(sep=";"),
            "points in size may be thousands",
        ),
        (
            lambda table: table.assign(
                rate="0,5 1,5 2".split() * 20, size=["850", "1.200"] * 30
            ).to_csv(sep="\t"),
            "points in size may be thousands",
        ),
        (lambda table: table.assign(kind=ROWS % 4 - 1).to_csv(), "label_column=kind has -1"),
        (
            lambda table: table.to_csv(index=False).replace(
                "\n", '\n\n1,"a\nb",NA\n12 cm,red,NA\n', 1
            ),
            "line 5 has 12 cm",
        ),
        (
            lambda table: table.to_csv(index=False) + '1,"a,NA\n2,15" b,NA\n',
            "line 62 .* quotation mark",
        ),
        (lambda table: table.assign(size=["(1.5)", "2", "3-"] * 20).to_csv(), r"has \(1\.5\)"),
        (lambda table: table.assign(split=["fit", "test"] * 30).to_csv(), "holds fit, test"),
        (lambda table: table.replace(0.0, np.inf).to_csv(), "line 2 has inf"),
        (
            lambda table: table.assign(split=["train", "unseen"] * 30).to_csv(),
            "dataset.split_column=split .* holds train, unseen",
        ),
    ],
)
def test_invalid_table_error_names_cause(modify, message):
    content = modify(TABLE)
    Path("table.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(UserError, match=message):
        load_table()


@pytest.mark.parametrize("marker", ["", "NA", "#N/A", "NaN", "null", "?", "#VALUE!"])
def test_missing_value_marker_is_not_a_class(marker):
    TABLE.assign(kind=["None", "mild", marker] * 20).to_csv("table.csv")
    dataset = load_table()
    assert (dataset.class_names, sum(dataset.excluded.values())) == (["None", "mild"], 20)


@pytest.mark.parametrize("word", ["unknown", "not recorded"])
def test_word_in_numeric_column_is_missing_value(word):
    sizes = (ROWS * 7 % 59 / 4).astype(object)
    TABLE.assign(size=np.where(ROWS % 7, sizes, "")).to_csv("table.csv")
    expected = load_table().fingerprint
    TABLE.assign(size=np.where(ROWS % 7, sizes, word)).to_csv("table.csv")
    dataset = load_table()
    assert dataset.fingerprint == expected
    assert f"missing values in size: {word}" in dataset.notes


def test_dotted_dates_are_read_like_iso_dates():
    fingerprints = set()
    for date_format in ("%d.%m.%Y", "%Y-%m-%d"):
        dates = pd.date_range("2024-09-16", periods=60).strftime(date_format)
        TABLE.assign(date=dates).to_csv("table.csv")
        fingerprints.add(load_table().fingerprint)
    assert len(fingerprints) == 1


@pytest.mark.parametrize(
    ("held_out", "footer", "test_count"),
    [(["test"] * 19 + [""], "", 19), (["eval"] * 20, "", 20), (["Test"] * 20, "Total,,,\n", 20)],
)
def test_split_column_with_other_values_gives_split(held_out, footer, test_count):
    content = TABLE.assign(part=["train"] * 40 + held_out).to_csv(index=False) + footer
    Path("table.csv").write_text(content, "utf-8")
    dataset = load_table()
    assert (len(dataset.test), dataset.sample_counts.used_count) == (test_count, 40 + test_count)
    assert list(dataset.table.categories) == ["color"]


def test_split_column_setting_chooses_between_columns():
    first, second = (np.where(count > ROWS, "train", "test") for count in (40, 50))
    TABLE.assign(first=first, second=second, mode=["train", "bus"] * 30).to_csv("table.csv")
    with pytest.raises(UserError, match=r"first, second all name splits: set dataset\.split_col"):
        load_table()
    dataset = load_table("dataset.split_column=second")
    assert (len(dataset.test), list(dataset.table.categories)) == (10, ["color", "mode"])


def load_table_with(columns, *overrides):
    TABLE.assign(**columns).to_csv("table.csv", index=False)
    return load_table(*overrides)


@pytest.mark.parametrize(
    "columns",
    [
        {"kfold": ROWS % 5},
        {"fold": np.where(ROWS < 50, ROWS % 5, -1) * 1.0},
        {"fold_id": ROWS % 12, "StratifiedKFold": [f"fold_{row % 3}" for row in ROWS]},
        {"cv_fold": np.where(ROWS < 50, (ROWS % 5).astype(str), "test")},
        {"split": ROWS % 3, "partition": ROWS % 2},
        {"is_train": np.ones(60, int), "fold": "?"},
    ],
)
def test_fold_column_is_not_a_feature(columns):
    expected, dataset = load_table_with({}), load_table_with(columns)
    assert dataset.fingerprint == expected.fingerprint
    assert all(f"{name} (" in dataset.notes[2] for name in columns)


@pytest.mark.parametrize(
    ("columns", "overrides"),
    [
        ({"is_train": (ROWS < 40) * 1}, ()),
        ({"isTest": ROWS >= 40, "kfold": ROWS % 5}, ()),
        ({"holdout_set": np.where(ROWS < 40, "", "yes")}, ()),
        ({"is_train": ROWS < 40}, ("dataset.columns=[size,color]",)),
        ({"test": ROWS >= 40}, ("dataset.split_column=test",)),
        ({"is_train": ROWS < 40, "is_test": ROWS >= 40}, ("dataset.split_column=is_test",)),
        ({"is_train": ROWS < 9, "part": np.where(ROWS < 40, "train", "test")}, ()),
    ],
)
def test_split_flag_is_equivalent_to_split_names(columns, overrides):
    expected = load_table_with({"split": np.where(ROWS < 40, "train", "test")})
    assert load_table_with(columns, *overrides).fingerprint == expected.fingerprint


def test_validation_flag_is_equivalent_to_split_names():
    expected = load_table_with({"split": np.where(ROWS < 40, "train", "val")})
    dataset = load_table_with({"is_valid": ROWS >= 40}, "dataset.split_column=is_valid")
    assert dataset.fingerprint == expected.fingerprint


@pytest.mark.parametrize("names", [["is_valid"], ["test"], ["is_train", "is_test"]])
def test_ambiguous_split_flag_is_rejected(names):
    with pytest.raises(UserError, match=rf"{', '.join(names)} .* set dataset\.split_column"):
        load_table_with(dict.fromkeys(names, ROWS < 40))


def test_split_column_none_ignores_split_flag():
    dataset = load_table_with({"is_train": ROWS < 40}, "dataset.split_column=none")
    assert dataset.fingerprint == load_table_with({}).fingerprint


@pytest.mark.parametrize(
    ("columns", "overrides"),
    [
        ({"fold_change": ROWS % 5, "skin_fold": ROWS % 7, "test_score": ROWS % 2}, ()),
        ({"cv": ROWS % 5 / 7, "split": ROWS % 4 / 3, "test": ROWS % 9}, ()),
        ({"kfold": ROWS % 5, "is_train": ROWS % 2}, ("dataset.columns=[size,kfold,is_train]",)),
    ],
)
def test_measured_or_listed_column_stays_a_feature(columns, overrides):
    assert load_table_with(columns, *overrides).notes[0] == f"numbers: size, {', '.join(columns)}"


@pytest.mark.parametrize("last_text", ['a 15" display', 'a display of 15"'])
def test_tsv_quotation_marks_are_literal(last_text):
    texts = ['"an open quotation', 'a "word" inside', '"Hi" he said', last_text]
    Path("table.tsv").write_text("text\tkind\n" + "".join(f"{text}\ta\n" for text in texts))
    assert read_cells(Path("table.tsv"))["text"].tolist() == texts
    for quoted in (texts, [*texts, "two\nlines\tand a tab"]):
        pd.DataFrame({"text": quoted, "kind": "a"}).to_csv("table.tsv", sep="\t", index=False)
        assert read_cells(Path("table.tsv"))["text"].tolist() == quoted


def test_encoding_is_identical_for_cells_and_pandas_values():
    columns = {
        " rate ": ["0,5", "1,250", "NA", " 2 ", "-"],
        "count": ["1", "", "3", "7"],
        "is_trial": ["TRUE", "FALSE", "True", "", "false"],
        "doors": ["2", "04", "more", "NA", "None", ""],
        "city": [" Köln", "Bonn\xa0", "n/a"],
        "kind": ["a", "b"],
    }
    table = pd.DataFrame({name: np.resize(cells, 60) for name, cells in columns.items()})
    table.to_csv("table.csv", sep=";", index=False)
    dataset = load_table()
    expected = dataset.table.encode(read_cells(Path("table.csv")))
    assert {row.tobytes() for row in expected} == {
        row.tobytes() for split in dataset.splits.values() for row in split.inputs
    }
    assert (expected[:, 4:].sum(axis=1) == 3).all()  # one category in each of three columns
    for options in ({}, {"decimal": ","}, {"dtype_backend": "numpy_nullable"}):
        parsed = pd.read_csv("table.csv", sep=";", **options)
        assert np.array_equal(dataset.table.encode(parsed), expected)
    # In a file of one row, pandas infers other types.
    for index, row in enumerate(pd.read_csv("table.csv", sep=";", chunksize=1, nrows=6)):
        assert np.array_equal(dataset.table.encode(row)[0], expected[index])


def test_stored_encoding_keeps_spellings_apart():
    encoding = TableEncoding({"x": 2.0}, ["x"], {"c": ["", "NA", "TRUE"]})
    rows = pd.DataFrame({"x": [1, None, 3], "c": ["NA", None, True]})
    assert encoding.encode(rows).tolist() == [[1, 0, 0, 1, 0], [2, 1, 1, 0, 0], [3, 0, 0, 0, 1]]


def write_images(directory):
    Path(directory).mkdir(parents=True)
    for row in ROWS:
        Image.new("L", (5, 5), int(row)).save(f"{directory}/{row}.png")


@pytest.mark.parametrize(
    ("directory", "suffix", "overrides"),
    [
        ("train", "", []),
        ("train_images/part", ".png", []),
        ("images", "", []),
        ("data/raw", "", ["dataset.image_directory=data/raw"]),
    ],
)
def test_image_ids_resolve_to_files(directory, suffix, overrides):
    write_images(directory)
    write_images("test")
    names = [f"{row}{suffix}" for row in ROWS]
    table = pd.DataFrame({"id": names, "lesion_id": ROWS // 3, "kind": ROWS % 2})
    table.to_csv("train.csv", index=False)
    test = load_table("dataset.path=train.csv", *overrides).test
    assert np.array_equal(test.inputs[:, 0, 0, 0] % 2, test.labels)
    assert (len(test), len(set(test.inputs[:, 0, 0, 0] // 3))) == (12, 4)


def test_missing_or_ambiguous_image_is_rejected():
    write_images("images")
    pd.DataFrame({"id": ROWS + 1, "kind": ROWS % 2}).to_csv("table.csv", index=False)
    with pytest.raises(UserError, match=r"line 61 .* id=60, .* no image .*image_directory"):
        load_table()
    write_images("images/masks")
    with pytest.raises(UserError, match=r"line 2 .*images/1\.png, .*masks/1\.png"):
        load_table()


@pytest.mark.parametrize("path", ["table.csv", "set.npz"])
def test_resizing_uses_interpolation_of_input_spec(path):
    pixels = np.random.default_rng(0).integers(256, size=(12, 16, 16), dtype=np.uint8)
    np.savez("set.npz", x=pixels, y=ROWS[:12] % 2)
    for row, image in enumerate(pixels):
        Image.fromarray(image).save(f"{row}.png")
    pd.DataFrame({"file": [f"{n}.png" for n in range(12)], "kind": ROWS[:12] % 2}).to_csv(
        "table.csv"
    )
    settings = load_settings(*TABLE_OVERRIDES, f"dataset.path={path}", "dataset.image_size=8")
    for spec in (InputSpec(), InputSpec(interpolation="bicubic")):
        resample = Image.Resampling[spec.interpolation.upper()]
        expected = np.array([Image.fromarray(x).resize((8, 8), resample) for x in pixels], int)
        actual = load_dataset(settings, spec).test.inputs[0, ..., 0]
        assert np.abs(expected - actual).max(axis=(1, 2)).min() <= 1


def test_period_among_integer_labels_is_missing_value():
    TABLE.assign(kind=["0", "1", "."] * 20).to_csv("table.csv")
    assert load_table().class_names == ["0", "1"]


def test_repeated_sentences_are_text_and_column_names_may_have_commas():
    posts = [f"this is the post number {row % 120}" for row in range(240)]
    pd.DataFrame({"title, body": posts, "kind": np.arange(240) % 2}).to_csv("table.csv")
    dataset = load_table()
    assert (dataset.is_text, dataset.columns) == (True, ("title, body",))
