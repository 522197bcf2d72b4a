import pytest
import torch
from torch import nn
from torch.nn import functional

from hcl_bench.cli.config import load_settings
from hcl_bench.errors import UserError
from hcl_bench.heads.layer_discovery import find_hidden_layers
from hcl_bench.heads.tracing import Trace
from hcl_bench.models.hinton import HintonNet
from hcl_bench.models.layers import LocallyConnected, ResponseNorm, flatten_features
from hcl_bench.models.lenet5 import LeNet5
from hcl_bench.models.mlp import MLP
from hcl_bench.models.resnet18 import ResNet18

RGB = (3, 32, 32)


@pytest.mark.parametrize(
    ("model", "shape", "parameters", "layers"),
    [
        (LeNet5, (1, 32, 32), 61_706, "conv1 conv2 conv3 dense"),
        (LeNet5, (1, 28, 28), 61_706, "conv1 conv2 conv3 dense"),
        (LeNet5, RGB, 62_006, "conv1 conv2 conv3 dense"),
        (HintonNet, RGB, 220_042, "conv1 conv2 conv3"),
        (ResNet18, RGB, 11_173_962, "stem " + " ".join(f"block{i}" for i in range(1, 9))),
        (MLP, (1000,), 428_140, "dense1 dense2 dense3 dense4"),
    ],
)
def test_model_has_expected_parameter_count_and_layers(model, shape, parameters, layers):
    network = model(shape, 10)
    assert sum(parameter.numel() for parameter in network.parameters()) == parameters
    assert find_hidden_layers(Trace(network, torch.zeros(1, *shape))) == layers.split()


@pytest.mark.parametrize("shape", [(1, 9, 9), (1, 28, 28), (3, 37, 50)])
@pytest.mark.parametrize(
    ("model", "options"),
    [
        (LeNet5, {"activation": "tanh", "pooling": "average"}),
        (HintonNet, {"pooling": ["max", "average", "average"], "dropout": True}),
        (ResNet18, {"width": 3}),
        (MLP, {}),
    ],
)
def test_model_accepts_any_image_size(model, options, shape):
    assert model(shape, 7, **options)(torch.randn(2, *shape)).shape == (2, 7)


@pytest.mark.parametrize(
    ("init", "squared_norm", "gain"), [("he", 2, 1), ("uniform", 1 / 3, 1), ("zero_residual", 2, 0)]
)
def test_resnet18_init_sets_weight_scale(init, squared_norm, gain):
    torch.manual_seed(0)
    block = ResNet18(RGB, 10, width=16, init=init).block8
    filters = block.conv1.weight.flatten(1)
    assert filters.square().sum(dim=1).mean().item() == pytest.approx(squared_norm, rel=0.02)
    assert block.bn2.weight.tolist() == [gain] * 128


@pytest.mark.parametrize(("option", "value"), [("width", 0), ("width", 0.5), ("init", "xavier")])
def test_resnet18_rejects_invalid_option(option, value):
    with pytest.raises(UserError, match=f"model.{option} is {value}, but must be"):
        ResNet18(RGB, 10, **{option: value})


def test_lenet5_matches_reference_implementation():
    model, images = LeNet5(RGB, 10), torch.randn(4, *RGB)
    maps = functional.max_pool2d(model.conv1[0](images).relu(), 2)
    maps = functional.max_pool2d(model.conv2[0](maps).relu(), 2)
    kernel = model.conv3[1].weight.view(120, 5, 5, 16).permute(0, 3, 1, 2)
    features = functional.conv2d(maps, kernel, model.conv3[1].bias).relu().flatten(1)
    torch.testing.assert_close(model(images), model.output(model.dense(features)))


def test_response_norm_matches_torch_in_value_and_gradient():
    maps = (50 * torch.randn(2, 64, 5, 5)).requires_grad_()
    actual, expected = ResponseNorm(64)(maps), nn.LocalResponseNorm(9, 1e-3, 0.75)(maps)
    torch.testing.assert_close(actual, expected)
    grad_output = torch.randn_like(actual)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, maps, grad_output) for y in (actual, expected))
    )


@pytest.mark.parametrize(("protocol", "torch_alpha"), [("paper", 9e-3), ("tuned", 1e-3)])
def test_hinton_response_norm_divides_alpha_only_under_tuned(protocol, torch_alpha):
    arguments = load_settings("model=hinton", f"protocol={protocol}").model.arguments
    norm, maps = HintonNet(RGB, 10, **arguments).conv1[-1], 50 * torch.randn(2, 64, 5, 5)
    torch.testing.assert_close(norm(maps), nn.LocalResponseNorm(9, torch_alpha, 0.75)(maps))


def test_locally_connected_with_tied_weights_equals_convolution():
    local, conv = LocallyConnected(3, 2, 4, 5), nn.Conv2d(3, 2, 3, padding=1, bias=False)
    local.weight.data[:] = conv.weight.flatten(1).T
    maps = torch.randn(2, 3, 4, 5)
    torch.testing.assert_close(local(maps), conv(maps))


def test_flatten_is_zero_copy_and_independent_of_memory_format():
    maps = torch.randn(2, 3, 4, 4)
    channels_last = maps.to(memory_format=torch.channels_last)
    assert flatten_features(channels_last).data_ptr() == channels_last.data_ptr()
    assert torch.equal(flatten_features(channels_last), flatten_features(maps))


@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 28, 28), (3, 33, 37), (2, 9, 40), (1, 34, 34)])
def test_fused_conv_pool_matches_unfused_layers(shape):
    layer = LeNet5(shape, 10).conv1.double()
    images = torch.randn(16, *shape).double().contiguous(memory_format=torch.channels_last)
    images[:, :, :8] = 1  # a flat background, whose pooling windows are tied
    fused, plain = layer(images), torch.nn.Sequential(*layer)(images)
    torch.testing.assert_close(fused, plain)
    grad_output, weights = torch.randn_like(plain), list(layer.parameters())
    torch.testing.assert_close(
        *(torch.autograd.grad(y, weights, grad_output) for y in (fused, plain))
    )
