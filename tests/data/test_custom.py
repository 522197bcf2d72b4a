import unicodedata
from hashlib import sha256
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from hcl_bench.cli.config import load_settings
from hcl_bench.data.dataset import load_dataset
from hcl_bench.data.readers.image_files import decode_image
from hcl_bench.errors import UserError

GRAY_PIXELS = np.uint8([[0, 100], [200, 255]])


def load_custom_dataset(path, *overrides):
    return load_dataset(load_settings("dataset=custom", f"dataset.path={path}", *overrides))


def save_images(directory, count=5, name="{}.png"):
    Path(directory).mkdir(parents=True, exist_ok=True)
    color = sha256(unicodedata.normalize("NFC", directory.partition("/")[2]).encode()).digest()[:2]
    for index in range(count):
        image = Image.new("RGB", (10 + index, 40 - index), (index, *color))
        image.save(Path(directory, name.format(index)))


def get_split_sizes(dataset):
    return [len(split) for split in (dataset.train, dataset.validation, dataset.test)]


def test_system_files_and_unicode_form_do_not_change_fingerprint():
    for root, accented in (("clean", "café au lait"), ("messy", "cafe\u0301 au lait")):
        save_images(f"{root}/{accented}", name="{}.png" if root == "clean" else "{} é.PNG")
        save_images(f"{root}/train")  # a class, because there is no other split directory
    save_images("messy/.ipynb_checkpoints")
    save_images("messy/train/.ipynb_checkpoints")
    for name in (".DS_Store", "notes.txt", "train/._a.jpg", "train/Thumbs.db", "train/README.md"):
        Path("messy", name).write_bytes(b"\0junk")
    clean, messy = load_custom_dataset("clean"), load_custom_dataset("messy")
    assert messy.class_names == ["café au lait", "train"]
    assert messy.fingerprint == clean.fingerprint
    assert (get_split_sizes(messy), messy.input_shape) == ([6, 2, 2], (3, 32, 32))


@pytest.mark.parametrize("mode", ["L", "P", "RGB", "RGBA", "LA", "I;16"])
def test_decode_image_returns_same_pixels_for_every_mode(mode):
    image_16_bit = Image.fromarray(GRAY_PIXELS.astype(np.uint16) * 257)
    (image_16_bit if mode == "I;16" else Image.fromarray(GRAY_PIXELS).convert(mode)).save(
        "image.png"
    )
    assert np.array_equal(decode_image(Path("image.png"), 32), np.dstack([GRAY_PIXELS] * 3))


def test_decode_image_applies_exif_orientation_and_white_background():
    exif = Image.Exif()
    exif[0x0112] = 6  # orientation: rotate clockwise for display
    Image.fromarray(np.rot90(GRAY_PIXELS)).save("rotated.png", exif=exif)
    assert np.array_equal(decode_image(Path("rotated.png"), 32)[..., 0], GRAY_PIXELS)
    assert decode_image(Image.new("RGBA", (1, 1), (9, 9, 9, 0)), 1).tolist() == [[[255] * 3]]


@pytest.mark.parametrize(
    ("held_out_names", "expected"),
    [
        (["Test Set"], [12, 3, 5]),
        (["TestingData"], [12, 3, 5]),
        (["TESTSET"], [12, 3, 5]),
        (["val"], [12, 3, 5]),
        (["val", "test"], [15, 5, 5]),
    ],
)
def test_predefined_splits_are_preserved_and_may_omit_classes(held_out_names, expected):
    for directory in ("train/a", "train/b", "train/c", *(f"{split}/c" for split in held_out_names)):
        save_images(f"set/{directory}")
    dataset = load_custom_dataset("set")
    assert (get_split_sizes(dataset), dataset.test.labels.tolist()) == (expected, [2] * 5)


def test_training_directory_is_not_read_as_class():
    for directory in ("seg_train/a", "seg_train/b", "unlabeled"):
        save_images(f"set/{directory}")
    assert load_custom_dataset("set").class_names == ["a", "b"]
    save_images("set/train2/a")
    with pytest.raises(UserError, match=r"ambiguous split directories .* seg_train, train2"):
        load_custom_dataset("set")


def test_error_lists_all_rare_classes_or_unreadable_files():
    save_images("set/a")
    save_images("set/rare", count=2)
    with pytest.raises(UserError, match=r"rare \(2\)"):
        load_custom_dataset("set")
    Path("set/a/0.png").write_bytes(Path("set/a/0.png").read_bytes()[:50])
    Path("set/a/page.jpg").write_text("<html>")
    with pytest.raises(UserError, match=r"unreadable: a/0\.png .*a/page\.jpg"):
        load_custom_dataset("set")


def test_data_exceeding_max_gb_is_rejected_before_reading():
    for name in "ab":
        Path("set", name).mkdir(parents=True)
        Path("set", name, "never opened.png").touch()
    with pytest.raises(UserError, match=r"would take 0.024 GB, exceeding dataset\.max_gb=0.01"):
        load_custom_dataset("set", "dataset.image_size=2000", "dataset.max_gb=0.01")
    np.savez_compressed("set.npz", x=np.zeros((1000, 1000)), y=np.zeros(1000))
    with pytest.raises(UserError, match=r"exceeding dataset\.max_gb=0\.001"):
        load_custom_dataset("set.npz", "dataset.max_gb=0.001")


def test_text_directories_are_read_as_utf8():
    for name in ("ham", "spam"):
        Path("set", name).mkdir(parents=True)
        for index, encoding in enumerate(["utf-8", "utf-8-sig", "utf-8"]):
            Path("set", name, f"{index}.TXT").write_text(
                f"{name} é{index}\n", encoding, newline="\r\n"
            )
    dataset = load_custom_dataset("set")
    texts = {text for split in dataset.splits.values() for text in split.inputs}
    assert texts == {f"{name} é{index}\n" for name in ("ham", "spam") for index in range(3)}
    Path("set/ham/0.TXT").write_text("é", "utf-16")
    with pytest.raises(UserError, match=r"ham/0\.TXT \(not UTF-8"):
        load_custom_dataset("set")


@pytest.mark.parametrize(
    ("labels", "names"),
    [
        (["cat", "dog"], ["cat", "dog"]),
        ([b"cat", b"dog"], ["cat", "dog"]),
        ([-1, 10], ["-1", "10"]),
        ([[2.0], [10.0]], ["2", "10"]),
    ],
)
def test_npz_labels_become_class_names(labels, names):
    np.savez("set.npz", X=np.repeat([[0], [1]], 10, axis=0), y=np.repeat(labels, 10, axis=0))
    dataset = load_custom_dataset("set.npz")
    assert dataset.class_names == names
    assert np.array_equal(dataset.train.labels, dataset.train.inputs[:, 0])


@pytest.mark.parametrize(
    ("shape", "expected"), [((8, 9), (1, 8, 9)), ((8, 9, 3), (3, 8, 9)), ((3, 8, 9), (3, 8, 9))]
)
def test_npz_image_layout_is_inferred(shape, expected):
    np.savez("set.npz", x=np.random.default_rng(0).random((10, *shape)), y=np.arange(10) % 2)
    assert load_custom_dataset("set.npz").input_shape == expected


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": [[1], [np.nan], [1], [1]], "y": [0, 0, 0, 7]}, r"NaN .* rows 1"),
        ({"x": [[1]] * 4, "y": [0, 0, 0, 7]}, r"7 \(1\)"),
        ({"x": [[1]] * 4, "y": [0, 1, np.nan, 0.5]}, "fractional labels in rows 2, 3"),
        ({"x": [[1]] * 4, "y": np.eye(4)}, "one label per sample"),
        ({"x": [[1]] * 4, "y": [0, 1] * 3}, "x has 4 samples and y has 6"),
        ({"x": [[1]] * 4, "y": np.array(["a"] * 4, dtype=object)}, r"astype\(str\)"),
        ({"data": [1]}, "has the keys data, but needs x and y"),
    ],
)
def test_invalid_npz_is_rejected(arrays, message):
    np.savez("set.npz", **arrays)
    with pytest.raises(UserError, match=message):
        load_custom_dataset("set.npz")


def test_npz_accepts_alternative_split_keys():
    x, y = np.zeros((8, 1)), np.arange(8) % 2
    np.savez(
        "set.npz",
        train_images=x,
        train_labels=y,
        X_valid=x[:2],
        y_valid=y[:2],
        test_x=x[:3],
        test_y=y[:3],
    )
    assert get_split_sizes(load_custom_dataset("set.npz")) == [8, 2, 3]
    np.savez("set.npz", x=x, y=y, test_pictures=x, test_answers=y)
    with pytest.raises(UserError, match="may add x_test and y_test"):
        load_custom_dataset("set.npz")


def test_hierarchy_file_preserves_names_and_rejects_duplicate_keys():
    np.savez("set.npz", x=np.zeros((9, 1)), y=["007", "no", "é"] * 3)
    Path("groups.yaml").write_text("a: [007, é]\nb: [no]\n", "utf-8-sig", newline="\r\n")
    assert load_custom_dataset("set.npz", "dataset.hierarchy=groups.yaml").levels[0].parents == (
        0,
        1,
        0,
    )
    Path("groups.yaml").write_text("a: [007]\na: [no]\n")
    with pytest.raises(UserError, match="a is defined twice"):
        load_custom_dataset("set.npz", "dataset.hierarchy=groups.yaml")
