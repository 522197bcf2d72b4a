import gzip
import pickle
from pathlib import Path

import numpy as np
import pytest

from hcl_bench.cli.config import load_settings
from hcl_bench.data.hierarchy import resolve_levels
from hcl_bench.data.readers.builtin_images import (
    CIFAR10_CLASSES,
    DIGITS,
    read_cifar,
    read_mnist_like,
)
from hcl_bench.data.splitting import hold_out, sample_stratified
from hcl_bench.errors import UserError

FASHION_CLASSES = (
    "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot".split(",")
)
PIXELS = np.random.default_rng(0).integers(256, size=(2, 3, 32, 32), dtype=np.uint8)


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_read_mnist_like_reads_torchvision_root_and_rejects_truncated_file(suffix):
    raw_directory = Path("MNIST/raw")
    raw_directory.mkdir(parents=True)
    for split in ("train", "t10k"):
        for name, array in (("images-idx3", PIXELS[:, 0]), ("labels-idx1", np.uint8([7, 3]))):
            content = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            content += array.tobytes()
            path = raw_directory / f"{split}-{name}-ubyte{suffix}"
            path.write_bytes(gzip.compress(content) if suffix else content)
    source = read_mnist_like("mnist", Path(), None)
    assert np.array_equal(source.inputs[source.splits == 2, ..., 0], PIXELS[:, 0])
    assert source.labels[source.splits == 2].tolist() == [7, 3]

    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(UserError, match=f"{path.name} is corrupt"):
        read_mnist_like("mnist", Path(), None)


def test_read_cifar_reads_torchvision_root_and_rejects_non_array_pickle():
    directory = Path("cifar-100-python")
    directory.mkdir()
    batch = {"data": PIXELS.reshape(2, -1), "fine_labels": [1, 0], "coarse_labels": [0, 0]}
    for name, content in (
        ("train", batch),
        ("test", batch),
        ("meta", {"fine_label_names": ["a", "b"]}),
    ):
        (directory / name).write_bytes(pickle.dumps(content, protocol=4))
    source = read_cifar("cifar100", Path(), None)
    assert np.array_equal(source.inputs[source.splits == 0], PIXELS.transpose(0, 2, 3, 1))
    assert (source.class_names, source.labels[2:].tolist()) == (["a", "b"], [1, 0])

    (directory / "test").write_bytes(pickle.dumps(Path()))
    with pytest.raises(UserError, match="forbidden global pathlib"):
        read_cifar("cifar100", Path(), None)


@pytest.mark.parametrize(
    ("dataset", "classes", "expected"),
    [
        ("mnist", DIGITS, ["0214340213"]),
        ("fmnist", FASHION_CLASSES, ["0000010111", "0102350545"]),
        ("cifar10", CIFAR10_CLASSES.split(), ["0011111100", "0235654612"]),
    ],
)
def test_builtin_hierarchy_matches_published_groups(dataset, classes, expected):
    levels = resolve_levels(load_settings(f"dataset={dataset}").dataset.hierarchy, classes)
    assert ["".join(map(str, level.parents)) for level in levels] == expected


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ({"x": ["a"], "y": ["b"]}, "omits the classes c"),
        ({"x": ["a", "b"], "y": ["c", "d"]}, "has unknown classes d"),
        ({"x": ["a", "b"], "y": ["b", "c"]}, "assigns multiple groups to b"),
    ],
)
def test_invalid_hierarchy_error_names_level_and_classes(groups, message):
    with pytest.raises(UserError, match=f"level kind {message}$"):
        resolve_levels({"kind": groups}, ["a", "b", "c"])


def test_splits_are_stratified_disjoint_and_seeded():
    labels = np.repeat([0, 1, 2], [800, 198, 2])
    remaining, held_out = hold_out(np.arange(1000), labels, np.arange(1000), 0.101, seed=0)
    assert np.bincount(labels[held_out]).tolist() == [80, 20, 1]
    assert sorted([*remaining, *held_out]) == list(range(1000))
    assert np.bincount(labels[sample_stratified(labels, 6, seed=0)]).tolist() == [2, 2, 2]
    first, repeated, other_seed = (
        sample_stratified(labels, 50, seed).tolist() for seed in (0, 0, 1)
    )
    assert first == repeated != other_seed
