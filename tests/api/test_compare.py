import sys
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import torch
from support import are_tensors_equal, make_tiny_bert
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Subset, TensorDataset

from hcl_bench import compare, load_run
from hcl_bench.errors import UserError
from hcl_bench.execution import run_session

SHORT_STUDY = {"lr": 0.1, "lam": 0.3, "seeds": [0], "epochs": 8, "batch_size": 16, "workers": 1}
LABELS = np.arange(150) % 3
FEATURES = 100 * (np.random.default_rng(0).normal(size=(150, 4)) + 5 * np.eye(4)[LABELS])


class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 3))

    def forward(self, features, offset=0):
        return super().forward((features - offset) / 100)


class PointDataset(torch.utils.data.Dataset):
    """A map-style dataset with the `classes` and `transform` attributes of torchvision's."""

    classes = ("ant", "bee", "cat")

    def __init__(self, rows, transform=None):
        self.rows, self.transform = rows, transform

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        features = torch.tensor(FEATURES[self.rows[index]], dtype=torch.float32)
        return (self.transform or torch.clone)(features), int(LABELS[self.rows[index]])


def add_noise(features):
    return features + 30 * torch.randn(4) + float(np.random.normal())


def load_last_run_weights(study, **options):
    run_directory = study.report.parents[2] / "runs" / study.runs["run"].iloc[-1]
    return load_run(run_directory, **options).network.state_dict()


def test_compare_passes_arrays_unchanged_and_returns_frames():
    state, names = torch.get_rng_state(), np.array(PointDataset.classes)[LABELS]
    study = compare(Net, (FEATURES, names), **SHORT_STUDY | {"seeds": range(2)}, name="insects")
    assert torch.equal(state, torch.get_rng_state())
    assert study.table[["dataset", "model", "variant"]].to_numpy().tolist() == [
        ["insects", "Net", "baseline"],
        ["insects", "Net", "hcl"],
    ]
    # Net divides by 100, so it would not learn from inputs that compare had standardized.
    assert study.table["mean"].min() > 90
    assert study.layers["layer"].unique().tolist() == ["1", "3", "output"]
    assert "150 samples found, 150 used" in study.report.read_text("utf-8")
    trained = load_run(Path("outputs/runs", study.runs["run"][0]), make_model=Net)
    assert np.mean(trained.predict(FEATURES.astype("f4")) == names) > 0.9


@pytest.mark.parametrize("form", ["dataset", "tuple", "dict"])
def test_equivalent_input_formats_give_equal_weights(form):
    x, zero, y = torch.tensor(FEATURES).float(), torch.zeros(150, 1), torch.tensor(LABELS)
    data = {
        "dataset": TensorDataset(x, zero, y),
        "tuple": ((x, zero), y),
        "dict": [
            {"features": a, "offset": b, "label": c} for a, b, c in zip(x, zero, y, strict=True)
        ],
    }[form]
    options = SHORT_STUDY | {"epochs": 2, "variants": ["hcl"]}
    studies = (compare(Net, dataset, **options) for dataset in ((FEATURES, LABELS), data))
    assert are_tensors_equal(*(load_last_run_weights(study, make_model=Net) for study in studies))


def test_validation_is_never_augmented(monkeypatch):
    recorded_splits, train = [], run_session.Trainer
    monkeypatch.setattr(
        run_session,
        "Trainer",
        lambda n, data, *a: recorded_splits.append(data) or train(n, data, *a),
    )
    augmented = Subset(PointDataset(range(120), add_noise), range(110))
    options = SHORT_STUDY | {"epochs": 1, "variants": ["baseline"]}
    compare(Net, augmented, PointDataset(range(120, 150)), **options)
    for split, is_unaugmented in (
        (recorded_splits[0].validation, True),
        (recorded_splits[0].train, False),
    ):
        inputs, _ = next(split.iterate_batches(99))
        assert bool(np.isin(inputs, FEATURES.astype("f4")).all()) == is_unaugmented

    with pytest.raises(UserError, match="pass validation= and test="):
        compare(Net, augmented, **SHORT_STUDY)
    with pytest.raises(UserError, match="test has random transforms"):
        compare(
            Net, PointDataset(range(120)), PointDataset(range(120, 150), add_noise), **SHORT_STUDY
        )


def test_loader_workers_and_workers_change_no_weight(request):
    # Classes defined in a notebook are also pickled by value.
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    request.addfinalizer(lambda: cloudpickle.unregister_pickle_by_value(sys.modules[__name__]))
    data = PointDataset(range(120), add_noise), PointDataset(range(120, 150))
    serial, parallel = (
        compare(
            Net,
            *data,
            **SHORT_STUDY | {"epochs": 2, "workers": 1 + n},
            loader_workers=n,
            output_dir=str(n),
            threads=1,
        )
        for n in (0, 1)
    )
    assert serial.runs.equals(parallel.runs)
    assert are_tensors_equal(
        load_last_run_weights(serial, make_model=Net),
        load_last_run_weights(parallel, make_model=Net),
    )


def test_runs_are_reused_only_for_same_model_and_data():
    def get_run_id(slope=0.1, scale=1.0, seed=0):
        generator = torch.Generator().manual_seed(seed)
        initial_weights = torch.randn(8, 4, generator=generator)

        def make_model():
            model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
            model[0].weight.data.copy_(initial_weights)
            model[1].forward = lambda x: (slope * x).tanh()
            return model

        data = PointDataset(range(150), lambda x: x * scale)
        study = compare(make_model, data, **SHORT_STUDY | {"epochs": 1}, variants=["baseline"])
        return study.runs["run"][0]

    ids = [
        get_run_id(),
        get_run_id(),
        get_run_id(slope=0.2),
        get_run_id(scale=1.1),
        get_run_id(seed=1),
    ]
    assert ids[0] == ids[1]
    assert len(set(ids)) == 4


def test_variable_length_token_ids_train_with_adamw():
    rng = np.random.default_rng(0)
    posts = [
        (torch.tensor([2, 5 + n % 2, *rng.integers(7, 10, 3 + n % 5)]), n % 2) for n in range(120)
    ]

    def collate(samples):
        tokens = pad_sequence([tokens for tokens, _ in samples], batch_first=True)
        labels = torch.tensor([label for _, label in samples])
        return {"input_ids": tokens, "attention_mask": tokens > 0, "labels": labels}

    options = SHORT_STUDY | {"lr": 3e-3, "optimizer": "adamw"}
    study = compare(make_tiny_bert, posts, collate_fn=collate, **options, variants=["hcl"])
    assert study.table["mean"][0] == study.layers["probe_acc"].max() == 100
    with pytest.raises(UserError, match="collate_fn"):
        compare(make_tiny_bert, posts, **options)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((lambda shared=Net(): shared, (FEATURES, LABELS)), {}, "same weights twice"),  # noqa: B008
        ((Net, (FEATURES, LABELS[:9])), {}, "150 inputs and 9 labels"),
        ((Net, (FEATURES, LABELS % 2)), {}, "3 outputs, but must have one for each"),
        ((Net, DataLoader(PointDataset(range(150)))), {}, "pass its .dataset"),
        ((Net, (FEATURES, LABELS)), {"lrr": 1}, "unknown setting lrr"),
        ((Net, (FEATURES, LABELS)), {"heads": {"layers": ["9"]}}, "layer 9 is not in the model"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, options, message):
    with pytest.raises(UserError, match=message):
        compare(*arguments, **SHORT_STUDY | options)
