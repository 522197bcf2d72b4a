"""Ordinary inputs that a reader could misinterpret without raising an error."""

import io
import random
import struct
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
import regex
from PIL import Image
from support import PINNED, make_setup, run_tiny_study

from hcl_bench.cli.config import load_settings
from hcl_bench.data.dataset import load_dataset
from hcl_bench.data.preprocessing.word2vec import FORMAT1_TOKEN_PATTERN, TOKEN_PATTERN, tokenize
from hcl_bench.errors import UserError

RNG = np.random.default_rng(0)


def load_custom_dataset(path="set", *overrides):
    return load_dataset(load_settings("dataset=custom", f"dataset.path={path}", *overrides))


def write_sample(name, content=None):
    path = Path("set", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str):
        path.write_text(content, "utf-8")
    else:
        pixels = RNG.integers(256, size=(4, 4, 3), dtype=np.uint8) if content is None else content
        Image.fromarray(pixels).save(path)
    return path


def write_image_tree(**counts):
    for directory, count in counts.items():
        for index in range(count):
            write_sample(f"{directory.replace('__', '/')}/{index}.png")


def get_distinct_inputs(split):
    return {x if isinstance(x, str) else x.tobytes() for x in split.inputs}


@pytest.mark.parametrize("suffix", ["png", "txt"])
def test_duplicates_stay_in_one_split(suffix):
    for index in range(40):
        content = f"post {index}" if suffix == "txt" else np.full((4, 4), index, np.uint8)
        for copy in range(3):
            write_sample(f"{index % 2}/{index} ({copy}).{suffix}", content)
    train, validation, test = map(get_distinct_inputs, load_custom_dataset().splits.values())
    assert [len(train), len(validation), len(test)] == [29, 3, 8]
    assert len(train | validation | test) == 40


def test_predefined_test_split_excludes_duplicate_images_but_not_equal_vectors():
    x, y = RNG.random((20, 4, 4)), np.arange(20) % 2
    np.savez("images.npz", x=x[:14], y=y[:14], x_test=x[10:], y_test=y[10:])
    np.savez("rows.npz", x=x[:14, 0], y=y[:14], x_test=x[10:, 0], y_test=y[10:])
    images, rows = load_custom_dataset("images.npz"), load_custom_dataset("rows.npz")
    assert (len(images.test), sum(images.excluded.values()), len(rows.test)) == (6, 4, 10)
    assert "test samples equal a training sample" in rows.notes[0]


@pytest.mark.parametrize(
    ("dtype", "max_value", "suffix"),
    [("u2", 120, "png"), ("u2", 1023, "tif"), ("i4", 2**20, "tif"), ("f4", 1, "tif")],
)
def test_high_bit_depth_images_preserve_precision(dtype, max_value, suffix):
    pixels = (RNG.random((12, 32, 32)) * max_value).astype(dtype)
    for index, image in enumerate(pixels):
        write_sample(f"{'ab'[index // 6]}/{index % 6}.{suffix}", image)
    np.savez("set.npz", x=pixels, y=np.arange(12) // 6)
    from_files, from_arrays = (
        next(
            make_setup("dataset=custom", f"dataset.path={path}")
            .workload.get_splits()
            .test.iterate_batches(9)
        )[0]
        for path in ("set", "set.npz")
    )
    assert np.allclose(from_files[:, :1], from_arrays, atol=1e-4)
    write_sample("a/shallow.png")
    with pytest.raises(UserError, match=r"shallow\.png has 8 bits"):
        load_custom_dataset()


@pytest.mark.parametrize(
    "layout",
    [
        {"a": 10, "b": 10, "test__a": 3, "test__b": 3},
        {"a__train": 10, "b__train": 10, "a__Test": 3, "b__Test": 3},
        {"train__a": 10, "train__b": 10, "val__a__images": 3, "val__b": 3},
    ],
)
def test_predefined_split_is_preserved_in_every_layout(layout):
    write_image_tree(**layout)
    dataset = load_custom_dataset()
    assert (dataset.class_names, dataset.sample_counts.used["test"]) == (["a", "b"], [3, 3])


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ({"train": 9, "test": 9}, "class directories are missing"),
        ({"train": 9, "valid": 9}, "class directories are missing"),
        ({"a": 9, "b": 9, "test": 9}, "class directories are missing in .*test"),
        ({"a__train": 9, "a__test": 9, "b": 9}, "directory for each split, but not b"),
        (
            {"train__a__images": 9, "train__b__images": 9, "val__images": 9},
            "no class for val/images",
        ),
        ({"train__a": 9, "train__b": 9, "test": 9}, None),
    ],
)
def test_ambiguous_layout_is_rejected(layout, message):
    write_image_tree(**layout)
    if message:
        with pytest.raises(UserError, match=message):
            load_custom_dataset()
    else:  # unlabeled test images, as in a competition
        assert load_custom_dataset().sample_counts.excluded == {
            "outside the class directories (test/0.png, …)": 9
        }


@pytest.mark.parametrize("seed", range(15))
def test_total_count_equals_used_plus_excluded_on_random_trees(seed):
    rng, total_count, usable_count = random.Random(seed), 0, 0
    layout = rng.choice(["{c}", "{s}/{c}", "{c}/{s}"])
    for directory in {layout.format(s=s, c=c) for s in ("train", "test") for c in "abc"}:
        for index in range(count := rng.randint(4, 7)):
            path = write_sample(f"{directory}/{rng.choice(['', 'deep/'])}{index}.png")
        total_count, usable_count = total_count + count, usable_count + count
        for extra in rng.sample(["note", "link", "loop", "pages", "hidden", "top_level"], 3):
            total_count += {"loop": 0, "hidden": 0, "pages": 3}.get(extra, 1)
            if extra == "pages":
                first, *rest = (
                    Image.fromarray(RNG.integers(256, size=(4, 4), dtype="u1")) for _ in range(3)
                )
                first.save(path.with_suffix(".tif"), save_all=True, append_images=rest)
                usable_count += 1
            elif extra in ("link", "loop"):
                path.with_name("link.png" if extra == "link" else "loop").symlink_to(
                    "gone" if extra == "link" else rng.choice([".", ".."])
                )
            else:
                write_sample(
                    {
                        "note": f"{directory}/a.csv",
                        "hidden": f"{directory}/.a",
                        "top_level": f"{total_count}.csv",
                    }[extra],
                    "",
                )
    counts = load_custom_dataset("set", f"test_size={rng.choice([4, 99])}").sample_counts
    assert counts.total_count == total_count == counts.used_count + sum(counts.excluded.values())
    assert counts.used_count + counts.excluded.get("beyond test_size", 0) == usable_count


@pytest.mark.parametrize(
    ("values", "names", "classes", "excluded"),
    [
        ([0, 1, -1], ["zero", "one", "two"], ["zero", "one"], 10),
        ([0, 2, 3, -100], None, ["0", "2", "3"], 10),
        ([-1, 1], ["no", "yes"], ["no", "yes"], 0),
        ([1, 2], ["zero", "one", "two"], ["one", "two"], 0),
        ([-2, -1, 0, 1], None, ["-2", "-1", "0", "1"], 0),
    ],
)
def test_unlabeled_samples_are_excluded(values, names, classes, excluded):
    labels = np.repeat(values, 10)
    np.savez("set.npz", x=labels[:, None], y=labels, **({"class_names": names} if names else {}))
    dataset = load_custom_dataset("set.npz")
    assert (dataset.class_names, sum(dataset.excluded.values())) == (classes, excluded)
    assert len(set(zip(dataset.train.labels, dataset.train.inputs[:, 0], strict=True))) == len(
        classes
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("टीमें मैचों", "टीमें मैचों"),
        ("足球ok比赛。", "足 球 ok 比 赛"),
        ("ไก่", "ไ ก่"),
        ("It's 2nd_Café", "it nd café"),
        ("مَدْرَسَة 한국어", "مَدْرَسَة 한국어"),
    ],
)
def test_tokenize_handles_any_script(text, expected):
    assert tokenize(text) == expected.split()


@pytest.mark.parametrize("pattern", [TOKEN_PATTERN, FORMAT1_TOKEN_PATTERN], ids=["new", "format1"])
def test_ascii_tokens_match_unicode_pattern(pattern):
    text = " ".join(f"{character} aB{character}c" for character in map(chr, range(128)))
    assert tokenize(text, pattern) == regex.findall(pattern, text.lower())


def test_chinese_text_is_learned_and_out_of_vocabulary_texts_are_rejected():
    for index in range(80):
        topic = ["足球 比赛 球员 教练", "银行 股票 市场 价格"][index % 2].split()
        write_sample(f"{index % 2}/{index}.txt", "".join(RNG.choice(topic, 30)))
    overrides = (
        "dataset=custom",
        "dataset.path=set",
        "model=mlp",
        "dataset.word2vec.dimensions=16",
    )
    (result,) = run_tiny_study(*PINNED, *overrides, "variants=[hcl]", "epochs=30")
    assert result.get_accuracy() == 100
    for index in range(60):
        write_sample(f"0/digits{index}.txt", str(index))
    with pytest.raises(UserError, match="60 of 140 texts have no known word"):
        run_tiny_study(*PINNED, *overrides)


def test_malformed_exif_and_200_megapixel_images_are_read():
    write_image_tree(a=3, b=3)
    tags = [
        (0x112, 3, 1, struct.pack("<HH", 6, 0)),
        (0x11A, 2, 3, b"72\0\0"),
    ]  # XResolution as text
    exif = b"Exif\0\0II*\0\x08\0\0\0\x02\0" + b"".join(struct.pack("<HHI4s", *tag) for tag in tags)
    Image.new("RGB", (8, 8)).save("set/a/odd.jpg", exif=exif + bytes(4), dpi=(72, 72))
    Image.new("L", (16320, 12240), 99).save("set/b/phone.jpg")
    assert load_custom_dataset().sample_counts.used_count == 8


def test_oversized_npz_header_is_rejected_before_allocation():
    with zipfile.ZipFile("set.npz", "w") as archive:
        for key, shape in (("x", (10**6, 10**6)), ("y", (10**6,))):
            header = {"descr": "|b1", "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(file := io.BytesIO(), header)
            archive.writestr(f"{key}.npy", file.getvalue())
    with pytest.raises(UserError, match=r"4e\+03 GB, exceeding dataset\.max_gb"):
        load_custom_dataset("set.npz")


@pytest.mark.parametrize("dtype", [bool, np.float64])
def test_npz_peak_memory_is_close_to_loaded_size(dtype):
    x = (RNG.random((10_000, 4000), np.float32) > 0.5).astype(dtype)
    np.savez("set.npz", x=x, y=np.arange(10_000) % 2)
    tracemalloc.start()
    dataset = load_custom_dataset("set.npz")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.35 * 4 * x.size
    assert get_distinct_inputs(dataset.test) <= {row.astype("f4").tobytes() for row in x}
    with pytest.raises(UserError, match=r"0\.16 GB"):
        load_custom_dataset("set.npz", "dataset.max_gb=0.1")


def test_fortran_order_does_not_change_fingerprint():
    x, y = RNG.random((20, 3, 5, 6)), np.arange(20) % 2
    np.savez("c.npz", x=x, y=y)
    np.savez_compressed("f.npz", x=np.asfortranarray(x), y=y)
    assert load_custom_dataset("c.npz").fingerprint == load_custom_dataset("f.npz").fingerprint


def test_1001_classes_raise_gdv_samples_and_oversized_head_is_rejected():
    np.savez(
        "set.npz", x=RNG.integers(256, size=(3003, 4, 4), dtype="u1"), y=np.arange(3003) % 1001
    )
    overrides = ("dataset=custom", "dataset.path=set.npz", "train_size=9999")
    assert make_setup(*overrides).evaluation_config.gdv_samples == 2002
    with pytest.raises(
        UserError, match=r"head on stem would take 12\.9 GB: use heads\.kind=pooled"
    ):
        make_setup(*overrides, "model=resnet18", "dataset.image_size=224", "variants=[hcl]")


def test_numeric_output_dir_is_parsed_as_string():
    assert load_settings("output_dir=2024_01_15").output_dir.name == "2024_01_15"
    assert load_settings("output_dir=1e3").output_dir.name == "1e3"
