from collections import namedtuple
from dataclasses import make_dataclass

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence
from torch.utils.data import ConcatDataset, DataLoader, Subset

from hcl_bench import analyze, compare, load_run
from hcl_bench.data.readers.batch_readers import DatasetReader
from hcl_bench.data.readers.python_datasets import read_python_datasets
from hcl_bench.errors import UserError
from hcl_bench.evaluation.measurement import unpack_classes

LABELS = np.arange(60) % 2
FEATURES = torch.randn(60, 4, generator=torch.Generator().manual_seed(0))
ROWS = list(zip(FEATURES, LABELS.tolist(), strict=True))


def make_mlp(num_classes=2):
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, num_classes))


class MaskedNet(nn.Module):
    def __init__(self, num_classes=2):
        super().__init__()
        self.layers = make_mlp(num_classes)

    def forward(self, features, mask=None):
        return self.layers(features if mask is None else features * mask)


class PackedNet(nn.Module):
    """Requires a batch that is sorted by decreasing length."""

    def __init__(self):
        super().__init__()
        self.embedding, self.gru = nn.Embedding(9, 8), nn.GRU(8, 8)
        self.hidden, self.output = nn.Linear(8, 8), nn.Linear(8, 2)

    def forward(self, tokens, lengths):
        packed = pack_padded_sequence(self.embedding(tokens), lengths, batch_first=True)
        return self.output(self.hidden(self.gru(packed)[1][0]).tanh())


class NamedDataset:
    """Has each of `classes` twice. A sample's only feature is the length of its class name."""

    def __init__(self, *classes):
        self.classes, self.targets = list(classes), list(range(len(classes))) * 2
        self.target_transform = None

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, index):
        label = self.targets[index]
        return torch.tensor([float(len(self.classes[label]))]), (self.target_transform or int)(
            label
        )


def read_source(train, test=None, model=make_mlp, collate=None):
    return read_python_datasets({"train": train, "test": test}, model, collate)


def collate_sorted(samples, side="right"):
    tokens, labels = zip(*sorted(samples, key=lambda sample: -len(sample[0])), strict=True)
    padded = pad_sequence(tokens, batch_first=True, padding_side=side)
    return padded, torch.tensor(list(map(len, tokens))), torch.tensor(labels)


def make_sequences(count):
    """Return (tokens, label) samples whose label is the parity of the last token."""
    generator = np.random.default_rng(0)
    sequences = [generator.integers(1, 9, generator.integers(4, 9)) for _ in range(count)]
    return [(torch.tensor(tokens), int(tokens[-1] % 2)) for tokens in sequences]


def test_sorting_collate_keeps_labels_aligned_in_training_and_evaluation():
    samples = make_sequences(200)
    train, test = samples[:160], samples[160:]
    options = {"lr": 0.03, "optimizer": "adamw", "epochs": 6, "batch_size": 16, "workers": 1}
    options |= {"seeds": [0], "variants": ["baseline"], "model": {"hidden_layers": ["hidden"]}}
    study = compare(PackedNet, train, test, collate_fn=collate_sorted, **options)
    assert study.table["mean"][0] == study.layers["probe_acc"].max() == 100
    assert study.layers["gdv"].max() < -0.5
    directory = f"outputs/runs/{study.runs['run'][0]}"
    run = load_run(directory, make_model=PackedNet, collate_fn=collate_sorted)
    (measurement,) = run.record.measurements.values()
    expected = [label for _, label in test]
    assert unpack_classes(measurement.predictions["output"]).tolist() == expected
    assert run.predict(test) == list(map(str, expected))


@pytest.mark.parametrize("side", ["left", "right"])
def test_collated_order_is_recovered_for_equal_labels_and_nested_sequences(side):
    samples = [(torch.ones(length, dtype=torch.int64), 0) for length in (2, 5, 3, 4)]
    reader = DatasetReader(samples, lambda batch: collate_sorted(batch, side)[::2])
    assert reader.read_with_order([0, 1, 2, 3])[1].tolist() == [1, 3, 2, 0]


def test_collate_that_keeps_order_is_evaluated_in_batches():
    assert not DatasetReader(ROWS, torch.utils.data.default_collate).reorders_samples()


def test_collate_that_drops_samples_is_rejected():
    with pytest.raises(UserError, match="collate_fn must return each sample once"):
        read_source(ROWS, collate=lambda samples: torch.utils.data.default_collate(samples[:9]))


@pytest.mark.parametrize(
    ("train", "test"),
    [
        (NamedDataset("a", "bb", "ccc"), NamedDataset("bb", "ccc")),
        (Subset(NamedDataset("a", "bb", "ccc"), [5, 0, 1, 3]), Subset(NamedDataset("ccc"), [1])),
        (
            Subset(ConcatDataset([NamedDataset("a", "bb"), NamedDataset("ccc", "a")]), range(1, 7)),
            ConcatDataset([NamedDataset("bb"), Subset(NamedDataset("ccc", "bb"), [3, 0])]),
        ),
    ],
)
def test_classes_are_matched_by_name(train, test):
    source = read_source(train, test)
    assert source.class_names == ["a", "bb", "ccc"]
    assert source.labels.tolist() == [int(x) - 1 for data in (train, test) for x, _ in data]


def test_labels_that_target_transform_aligns_are_not_renumbered():
    test = NamedDataset("bb", "ccc", "a")
    test.target_transform = [1, 2, 0].__getitem__
    assert read_source(NamedDataset("a", "bb", "ccc"), test).labels[6:].tolist() == [1, 2, 0] * 2


def test_classes_with_equal_names_stay_distinct():
    source = read_source(NamedDataset("crane", "crane"), NamedDataset("crane", "crane"))
    assert source.labels.tolist() == [0, 1] * 4


@pytest.mark.parametrize("mask", [[1, 1, 0, 0], [1.0, 1.0, 0.0, 0.0], np.array([1.0, 1, 0, 0])])
def test_list_field_reaches_model(mask):
    samples = [{"features": x, "mask": mask, "label": y} for x, y in ROWS]
    assert (
        read_source(samples, model=MaskedNet).inputs.read([0, 1])["mask"].tolist()
        == [[1, 1, 0, 0]] * 2
    )
    model = MaskedNet()
    masked = [(x * torch.tensor([1, 1, 0, 0]), y) for x, y in ROWS]
    actual, expected = (analyze(model, DataLoader(x, 4), "layers.1") for x in (samples, masked))
    assert actual.equals(expected)


def test_only_dict_field_is_passed_by_position_and_metadata_is_listed():
    samples = [{"image": x, "path": f"{x[0]}.png", "label": y} for x, y in ROWS]
    source, model = read_source(samples), make_mlp()
    assert torch.equal(source.inputs.read([3, 4]), FEATURES[3:5])
    assert source.notes == ("not passed to the model: path",)
    assert analyze(model, DataLoader(samples, 8)).equals(analyze(model, DataLoader(ROWS, 8)))


def test_dataframe_columns_are_matched_by_name_across_splits():
    frame = pd.DataFrame(FEATURES.numpy(), columns=list("abcd"))
    source = read_source((frame, LABELS), (frame[list("dcba")], LABELS))
    assert torch.equal(source.inputs.read([60, 61]), FEATURES[:2])


@pytest.mark.parametrize(
    ("make_sample", "model", "message"),
    [
        (lambda x, y: (x, y, f"{x[0]}.png"), MaskedNet, "label as its last item"),
        (lambda x, y: (x, y, "site"), make_mlp, "label as its last item"),
        (lambda x, y: (x, "name", y), MaskedNet, "input 1 must be numeric"),
        (lambda x, y: {"features": x, "index": 1, "label": y}, MaskedNet, "argument 'index'"),
        (lambda x, y: {"features": x, "mask": "1100", "label": y}, MaskedNet, "takes mask"),
        (lambda x, y: {"features": x, "class": y}, MaskedNet, "dict with the key label"),
    ],
)
def test_invalid_sample_structure_is_rejected(make_sample, model, message):
    with pytest.raises(UserError, match=message):
        read_source([make_sample(x, y) for x, y in ROWS], model=model)


def test_split_with_other_fields_is_rejected():
    train = [{"features": x, "mask": x, "label": y} for x, y in ROWS]
    with pytest.raises(UserError, match="training samples had features, mask"):
        read_source(train, [{"features": x, "label": y} for x, y in ROWS], MaskedNet)


@pytest.mark.parametrize(("classes", "marker"), [((0, 1), -100), (("a", "b"), "")])
def test_analyze_draws_only_labeled_samples(classes, marker):
    labeled = [(x, classes[y]) for x, y in ROWS]
    mixed = [sample for row in labeled for sample in (row, (row[0] + 1, marker))]
    model = make_mlp()
    actual, expected = (analyze(model, DataLoader(x, 8), samples=40) for x in (mixed, labeled))
    assert actual.equals(expected)


def test_analyze_reads_minus_one_beside_one_class_as_a_class():
    model = make_mlp()
    expected = analyze(model, DataLoader(ROWS, 64))
    assert analyze(model, (FEATURES.double().numpy(), 2 * LABELS - 1)).equals(expected)


@pytest.mark.parametrize("label_type", [float, bool])
def test_classes_are_matched_by_name_for_labels_of_any_numeric_type(label_type):
    train, test = NamedDataset("a", "bb"), NamedDataset("bb", "a")
    train.target_transform = test.target_transform = label_type
    assert read_source(train, test).labels.tolist() == [0, 1, 0, 1, 1, 0, 1, 0]


def test_dataset_without_classes_is_rejected_beside_other_numbering():
    unnamed = list(NamedDataset("a", "bb", "ccc"))
    assert read_source(unnamed, NamedDataset("a", "bb", "ccc")).labels.tolist() == [0, 1, 2] * 4
    with pytest.raises(UserError, match=r"classes=bb, ccc.* set classes on each Dataset"):
        read_source(unnamed, NamedDataset("bb", "ccc"))
    with pytest.raises(UserError, match="set classes on each Dataset"):
        read_source(ConcatDataset([NamedDataset("a", "bb"), NamedDataset("bb", "a"), unnamed]))


@pytest.mark.parametrize("container", [list, pd.Series])
@pytest.mark.parametrize("missing", [None, np.nan])
def test_missing_string_label_is_rejected(container, missing):
    with pytest.raises(UserError, match="train has None, NaN or fractional labels in rows 2, 5"):
        read_source((FEATURES, container(["a", "b", missing] * 20)))


@pytest.mark.parametrize("create_type", [namedtuple, make_dataclass])
def test_label_field_is_found_by_name(create_type):
    sample_type = create_type("Sample", ["features", "label", "mask"])
    source = read_source([sample_type(x, y, 1 - y) for x, y in ROWS], model=MaskedNet)
    assert source.labels.tolist() == LABELS.tolist()
