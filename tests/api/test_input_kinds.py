"""A run predicts, analyzes and exports whatever its study accepted."""

import json
import weakref
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from support import WORDS, get_run_directory, make_setup, make_tiny_bert, run_tiny_study
from torch import nn
from torch.utils.data import Subset, TensorDataset

from hcl_bench import analyze, compare, load_run
from hcl_bench.errors import UserError
from hcl_bench.evaluation.measurement import unpack_classes
from hcl_bench.inference import input_kinds

TRAIN_COUNT, SAMPLE_COUNT = 60, 80
LABELS = np.arange(SAMPLE_COUNT) % 3
TRAIN_ROWS, TEST_ROWS = slice(TRAIN_COUNT), slice(TRAIN_COUNT, None)
OPTIONS = {"lr": 0.03, "epochs": 3, "batch_size": 8, "workers": 1, "probe_samples": 0}


class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))

    def forward(self, features, offset=0):
        return super().forward((features - offset).flatten(1)).squeeze()


def make_features(generator, width=4):
    return generator.normal(size=(SAMPLE_COUNT, width)) + 2 * np.eye(width)[LABELS]


def make_python_kind(kind, generator):
    """Return a function from rows to the data for `compare`, and one from a row to its sample."""
    x, offset = make_features(generator), generator.normal(size=(SAMPLE_COUNT, 4)) / 4
    frame, maps = pd.DataFrame(x, columns=list("abcd")), torch.tensor(x).view(-1, 1, 2, 2).float()
    dicts = [{"image": row, "name": "a", "label": y} for row, y in zip(x, LABELS, strict=True)]
    return {
        "float64": (lambda rows: (x[rows], LABELS[rows]), lambda row: x[row]),
        "lists": (lambda rows: (x[rows].tolist(), LABELS[rows]), lambda row: x[row].tolist()),
        "frame": (lambda rows: (frame[rows], LABELS[rows]), lambda row: frame.iloc[row, ::-1]),
        "tuple": (
            lambda rows: ((x[rows], offset[rows]), LABELS[rows]),
            lambda row: (x[row], offset[row]),
        ),
        "dict": (
            lambda rows: ({"features": x[rows], "offset": offset[rows]}, LABELS[rows]),
            lambda row: {"offset": offset[row], "features": x[row]},
        ),
        "dataset": (
            lambda rows: Subset(TensorDataset(maps, torch.tensor(LABELS)), range(80)[rows]),
            lambda row: [maps[row]],
        ),
        "dict samples": (dicts.__getitem__, dicts.__getitem__),
    }[kind]


def train_python_run(get_data):
    splits = get_data(TRAIN_ROWS), get_data(TEST_ROWS)
    study = compare(Net, *splits, seeds=[0], variants=["baseline"], **OPTIONS)
    return load_run(f"outputs/runs/{study.runs['run'][0]}", make_model=Net)


def train_file_run(*overrides):
    options = [f"{name}={value}" for name, value in OPTIONS.items()]
    options += ["dataset=custom", "model=mlp", "variants=[baseline]", "seeds=[0]"]
    return load_run(get_run_directory(run_tiny_study(*options, *overrides)[0]))


def save_images(generator):
    """Write images of different sizes to images/<split>/<class>/, and return their paths."""
    paths = []
    for row, color in enumerate(make_features(generator, 3)):
        split = "train" if row < TRAIN_COUNT else "test"
        paths.append(Path("images", split, f"class{LABELS[row]}", f"{row}.png"))
        paths[-1].parent.mkdir(parents=True, exist_ok=True)
        pixels = generator.normal(100 + 30 * color, 20, (*generator.integers(5, 14, 2), 3))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(paths[-1])
    return paths


def make_table(kind, generator):
    if kind == "numbers":
        frame = pd.DataFrame(make_features(generator), columns=list("abcd")).round(4)
        frame.loc[generator.integers(SAMPLE_COUNT, size=9), "a"] = np.nan
        return frame.assign(color=generator.choice(["red", "blue", None], SAMPLE_COUNT))
    if kind == "images":
        return pd.DataFrame({"file": list(map(str, save_images(generator)))})
    words = [[f"{prefix}{letter}" for letter in "abcdefgh"] for prefix in ("lo", "mi", "hi")]
    texts = ([" ".join(generator.choice(words[y], 7)) for y in LABELS] for _ in range(2))
    return pd.DataFrame(dict(zip(("title", "body"), texts, strict=True)))


def assert_stored_predictions(run, batch, samples):
    (measurement,) = run.record.measurements.values()
    logits = run.logits(batch)
    assert logits.argmax(1).tolist() == unpack_classes(measurement.predictions["output"]).tolist()
    assert len(logits.argmax(1).unique()) > 1  # a constant prediction would hide a wrong encoding
    torch.testing.assert_close(torch.cat([run.logits(sample) for sample in samples]), logits)


@pytest.mark.parametrize(
    ("seed", "kind"),
    list(enumerate(["float64", "lists", "frame", "tuple", "dict", "dataset", "dict samples"])),
)
def test_python_inputs_give_stored_predictions(seed, kind):
    get_data, get_sample = make_python_kind(kind, np.random.default_rng(seed))
    run, test = train_python_run(get_data), get_data(TEST_ROWS)
    assert_stored_predictions(run, test, map(get_sample, range(TRAIN_COUNT, SAMPLE_COUNT)))
    if isinstance(test, tuple):
        assert torch.equal(run.logits(test[0]), run.logits(test))


@pytest.mark.parametrize(("seed", "kind"), list(enumerate(["numbers", "texts", "images"])))
def test_table_rows_give_stored_predictions_and_gdv(seed, kind):
    splits = np.where(np.arange(SAMPLE_COUNT) < TRAIN_COUNT, "train", "test")
    table = make_table(kind, np.random.default_rng(seed)).assign(label=LABELS, split=splits)
    table.to_csv("table.csv", index=False)
    overrides = ["dataset.path=table.csv", "dataset.label_column=label"]
    overrides += {
        "texts": ["dataset.word2vec.dimensions=8"],
        "images": ["dataset.image_size=4"],
    }.get(kind, [])
    run = train_file_run(*overrides)
    rows = pd.read_csv("table.csv").iloc[TEST_ROWS, ::-1]
    assert_stored_predictions(run, rows, (rows.iloc[row] for row in range(len(rows))))
    assert torch.allclose(run.logits(Path("table.csv"))[TEST_ROWS], run.logits(rows), atol=1e-5)
    (measurement,) = run.record.measurements.values()
    layer = measurement.layers[1]
    analysis = analyze(run, (rows, rows["label"]), layer.layer)
    assert analysis["gdv"][0] == pytest.approx(layer.gdv, abs=1e-5)


def test_image_directory_gives_stored_predictions_in_bounded_memory(monkeypatch):
    paths = sorted(save_images(np.random.default_rng(0))[TEST_ROWS])
    run = train_file_run("dataset.path=images", "dataset.image_size=4")
    Path("images/test/notes.txt").write_text("not an image")
    references, live_counts, convert = [], [], input_kinds.convert_images

    def record_images(*arguments):
        references.append(weakref.ref(images := convert(*arguments)))
        live_counts.append(sum(reference() is not None for reference in references))
        return images

    monkeypatch.setattr(input_kinds, "convert_images", record_images)
    monkeypatch.setattr(input_kinds, "SAMPLE_CHUNK_SIZE", 5)
    assert_stored_predictions(run, "images/test", paths)
    assert max(live_counts) <= 5
    Path("images/test/broken.png").write_text("not an image")
    with pytest.raises(UserError, match=r"cannot read image .*broken\.png"):
        run.predict("images/test")


@pytest.mark.parametrize("kind", ["dataset", "dict"])
def test_run_of_compare_is_exported(kind):
    get_data, _ = make_python_kind(kind, np.random.default_rng(0))
    run = train_python_run(get_data)
    run.export("exported")
    backbone, data = torch.export.load("exported/backbone.pt2").module(), get_data(slice(5))
    if kind == "dict":
        logits = backbone(**{name: torch.tensor(x).float() for name, x in data[0].items()})
    else:
        logits = backbone(torch.stack([x for x, _ in data]))
    torch.testing.assert_close(logits, run.logits(data))
    expected_shape = {"features": [4], "offset": [4]} if kind == "dict" else [1, 2, 2]
    metadata = json.loads(Path("exported/preprocessing.json").read_text())
    assert metadata["input_shape"] == expected_shape


def test_tokenized_run_is_exported_for_any_text_length():
    from transformers import BertTokenizer

    make_tiny_bert().bert.save_pretrained("bert")
    tokenizer = BertTokenizer({word: index for index, word in enumerate(WORDS)})
    tokenizer.save_pretrained("bert")
    generator = np.random.default_rng(0)
    texts = [" ".join(generator.choice(WORDS[5:], generator.integers(6, 12))) for _ in LABELS]
    pd.DataFrame({"text": texts, "label": LABELS}).to_csv("table.csv", index=False)
    overrides = "dataset.path=table.csv", "dataset.label_column=label", "epochs=1", "lr=1e-3"
    run = train_file_run("model=huggingface", "model.arch=bert", *overrides)
    run.export("exported")
    backbone = torch.export.load("exported/backbone.pt2").module()
    for batch in (["good film", "very very bad book", "bad"], ["very " * 20]):
        logits = backbone(**tokenizer(batch, padding=True, return_tensors="pt"))
        torch.testing.assert_close(logits, run.logits(batch))


@pytest.mark.parametrize("is_file", [False, True])
def test_images_are_resized_as_in_training_of_pretrained_model(is_file):
    import timm

    model = timm.create_model("test_resnet")
    model.pretrained_cfg |= {"input_size": (3, 32, 32), "interpolation": "bicubic"}
    timm.models.save_for_hf(model, "resnet", safe_serialization=True)
    generator = np.random.default_rng(0)
    images = generator.integers(256, size=(SAMPLE_COUNT, 6, 6, 3), dtype=np.uint8)
    splits = {"x_train": images[TRAIN_ROWS], "x_test": images[TEST_ROWS]}
    np.savez("images.npz", **splits, y_train=LABELS[TRAIN_ROWS], y_test=LABELS[TEST_ROWS])
    raw = sorted(save_images(generator)[TEST_ROWS]) if is_file else images[TEST_ROWS]
    overrides = "model=timm", "model.arch='local-dir:resnet'", "epochs=1", "lr=1e-3"
    overrides += ("dataset=custom", f"dataset.path={'images' if is_file else 'images.npz'}")
    expected, _ = next(make_setup(*overrides).workload.get_splits().test.iterate_batches(99))
    assert torch.equal(torch.cat(list(train_file_run(*overrides).iterate_batches(raw))), expected)


def test_inputs_unlike_training_samples_are_rejected():
    run = train_python_run(make_python_kind("frame", np.random.default_rng(0))[0])
    for inputs, message in (
        (pd.DataFrame({"a": [1.0], "b": [1.0]}), "lacks the training columns c, d"),
        (np.zeros((2, 4), np.uint8), "training samples were torch.float32"),
        (np.zeros((2, 2, 4)), r"sample shape \(2, 4\)"),
        ((np.zeros(4), np.zeros(4)), "different sample counts"),
        (np.full((2, 4), np.nan), "must be finite"),
        (np.zeros((0, 4)), "no samples"),
        ("photo.png", "trained on tensors"),
    ):
        with pytest.raises(UserError, match=message):
            run.predict(inputs)
