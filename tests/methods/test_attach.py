import copy

import pytest
import torch
import torchvision
from support import are_tensors_equal
from torch import nn
from torch.nn.functional import cross_entropy

from hcl_bench import attach_heads
from hcl_bench.errors import UserError
from hcl_bench.heads.layer_discovery import find_hidden_layers
from hcl_bench.heads.tracing import Trace

LABELS = torch.tensor([0, 1, 2, 3, 1, 2])


def make_sequential():
    return nn.Sequential(
        nn.Linear(5, 64), nn.ReLU(inplace=True), nn.Linear(64, 8), nn.ReLU(), nn.Linear(8, 4)
    )


class Encoder(nn.Module):
    def __init__(self, batch_first=True):
        super().__init__()
        self.batch_first = batch_first
        self.embedding = nn.Embedding(20, 8)
        layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=batch_first)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=batch_first)
        self.output = nn.Linear(8, 4)

    def forward(self, tokens, padding=None):
        features = self.embedding(tokens if self.batch_first else tokens.T)
        features = self.encoder(features, src_key_padding_mask=padding)
        return self.output(features.mean(dim=int(self.batch_first)))


def assert_same_loss_and_gradients(network, inputs, expected):
    loss = network.loss(network(inputs), LABELS)
    torch.testing.assert_close(loss, expected)
    parameters = list(network.parameters())
    torch.testing.assert_close(*(torch.autograd.grad(x, parameters) for x in (loss, expected)))


def test_head_input_is_unaffected_by_in_place_relu():
    model, inputs = make_sequential(), torch.randn(6, 5)
    network = attach_heads(model, ["0", "3"], inputs, lam=[0.3, 2])
    wide, narrow = (classifier.linear for classifier in network.classifiers)
    first = model[0](inputs)
    second = model[2](first.relu()).relu()
    expected = (
        cross_entropy(model[4](second), LABELS)
        + 0.3 * cross_entropy(wide(first * 4 / 64**0.5), LABELS)
        + 2 * cross_entropy(narrow(second), LABELS)
    )
    assert_same_loss_and_gradients(network, inputs, expected)


@pytest.mark.parametrize("kind", ["plain", "scaled", "pooled"])
def test_resnet18_loss_and_gradients_match_reference(kind):
    model = torchvision.models.resnet18(num_classes=4).double()
    images = torch.randn(6, 3, 32, 32).double()
    network = attach_heads(model, ["layer1"], images, lam=0.5, kind=kind)
    maps = model.layer1(model.maxpool(model.bn1(model.conv1(images)).relu()))  # (6, 64, 8, 8)
    logits = model.fc(model.layer4(model.layer3(model.layer2(maps))).mean(dim=(2, 3)))
    head_input = {
        "plain": maps,
        "scaled": maps * 4 / 64,
        "pooled": nn.functional.adaptive_avg_pool2d(maps, 4) * 4 / 32,
    }[kind]
    hidden = network.classifiers[0].linear(head_input.permute(0, 2, 3, 1).flatten(1))
    expected = cross_entropy(logits, LABELS) + 0.5 * cross_entropy(hidden, LABELS)
    assert_same_loss_and_gradients(network, images, expected)


@pytest.mark.parametrize("batch_first", [True, False])
def test_transformer_head_accepts_another_sequence_length(batch_first):
    model, tokens = Encoder(batch_first), torch.randint(20, (6, 6))
    network = attach_heads(model, ["encoder.layers.0"], tokens[:3, :3])
    states = model.encoder.layers[0](model.embedding(tokens if batch_first else tokens.T))
    hidden = network.classifiers[0].linear(states.mean(dim=int(batch_first)))
    expected = cross_entropy(model(tokens), LABELS) + cross_entropy(hidden, LABELS)
    assert_same_loss_and_gradients(network, tokens, expected)


def test_padded_batch_gives_same_logits_in_training_and_inference():
    batch = {
        "tokens": torch.randint(20, (2, 5)),
        "padding": torch.arange(5) >= torch.tensor([[3], [5]]),
    }
    network = attach_heads(Encoder(), ["encoder.layers.0"], batch)
    trained = network(**batch).hidden
    with torch.no_grad():
        torch.testing.assert_close(network.eval()(**batch).hidden, trained)


def test_head_reads_first_item_of_tuple_output():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.output = nn.LSTM(3, 8, batch_first=True), nn.Linear(8, 4)

        def forward(self, steps):
            states, _ = self.lstm(steps)
            return self.output(states[:, -1])

    model, steps = Recurrent(), torch.randn(6, 5, 3)
    network = attach_heads(model, ["lstm"], steps, alpha=0.5)
    expected = network.classifiers[0].linear(model.lstm(steps)[0].mean(dim=1))
    torch.testing.assert_close(tuple(network(steps)), (model(steps), {"lstm": expected}))


def test_attach_heads_does_not_modify_backbone():
    model = torchvision.models.resnet18(num_classes=4)
    model.layer1.eval()
    before, modes = copy.deepcopy(model.state_dict()), [part.training for part in model.modules()]
    attach_heads(model, ["layer2"], torch.randn(1, 3, 32, 32))
    assert are_tensors_equal(before, model.state_dict())
    assert [part.training for part in model.modules()] == modes
    assert not any(part._forward_hooks or part._forward_pre_hooks for part in model.modules())


def test_network_survives_deepcopy_and_pickling():
    inputs = torch.randn(6, 5)
    network = attach_heads(make_sequential(), ["1"], inputs, coarse={"1": [0, 0, 1, 1]})
    expected = tuple(network(inputs))
    torch.save(network, "whole.pt")
    copies = [copy.deepcopy(network), torch.load("whole.pt", weights_only=False)]
    nn.init.zeros_(network.backbone[0].weight)
    for other in copies:
        torch.testing.assert_close(tuple(other(inputs)), expected)


def test_forward_to_skips_later_layers():
    model, inputs, later_calls = make_sequential(), torch.randn(6, 5), []
    network = attach_heads(model, ["1"], inputs)
    expected = network(inputs).hidden["1"]
    model[2].register_forward_pre_hook(lambda *_: later_calls.append(1))
    assert torch.equal(network.forward_to("1", inputs), expected)
    assert not later_calls


@pytest.fixture(scope="module")
def resnet_with_unused_layer():
    model = torchvision.models.resnet18(num_classes=4)
    model.spare = nn.ReLU()
    return model


@pytest.mark.parametrize(
    ("layers", "options", "message"),
    [
        (["nope"], {}, "nope is not in the model; choose from conv1, bn1, relu, maxpool, layer1"),
        (["layer1.0.relu"], {}, "called 2 times"),
        (["spare"], {}, "never called"),
        (["layer1", "layer1"], {}, "repeats"),
        (["layer1"], {"lam": [1, 2]}, "lam is a list of 2"),
        (["layer1"], {"lam": -1}, "lam is -1"),
        (["layer1"], {"method": "simultaneous"}, "method is simultaneous, but .* baseline, hcl"),
        (["layer1"], {"coarse": {"layer1": [0, 1]}}, "each of the 4 classes"),
        (["layer1"], {"coarse": {"layer2": [0, 0, 1, 1]}}, "not among the layers"),
    ],
)
def test_attach_heads_rejects_invalid_arguments(layers, options, message, resnet_with_unused_layer):
    with pytest.raises(UserError, match=message):
        attach_heads(resnet_with_unused_layer, layers, torch.zeros(1, 3, 32, 32), **options)


def test_discovery_finds_layers_in_third_party_models():
    resnet = Trace(torchvision.models.resnet18(), torch.zeros(1, 3, 32, 32))
    assert find_hidden_layers(resnet) == ["maxpool", "layer1", "layer2", "layer3", "avgpool"]
    assert find_hidden_layers(Trace(make_sequential(), torch.zeros(1, 5))) == ["1", "3"]
    assert find_hidden_layers(Trace(nn.Sequential(make_sequential()), torch.zeros(1, 5))) == [
        "0.1",
        "0.3",
    ]
