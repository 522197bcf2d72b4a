from itertools import product

import pytest
import torch
from support import compute_first_gradients, compute_relative_error
from torch import nn
from torch.nn.functional import conv2d

from hcl_bench.training.acceleration import winograd
from hcl_bench.training.acceleration.winograd import WinogradConvolutions, convolve


@pytest.fixture
def winograd_calls(monkeypatch):
    """Record the kernel shape of each call to `convolve`."""
    shapes = []

    def record_call(maps, kernels, bias):
        shapes.append(tuple(kernels.shape))
        return convolve(maps, kernels, bias)

    monkeypatch.setattr(winograd, "convolve", record_call)
    return shapes


def append_gradients(outputs, inputs):
    grad_output = torch.randn(outputs.shape, generator=torch.Generator().manual_seed(1))
    return outputs, *torch.autograd.grad(outputs, inputs, grad_output.to(outputs.dtype))


@pytest.mark.parametrize("kernel_size", [3, 5])
def test_convolve_matches_conv2d_at_every_size(kernel_size, monkeypatch):
    monkeypatch.setattr(winograd, "TILE_CHUNK_SIZE", 3)  # several chunks, with a partial last chunk
    torch.manual_seed(0)
    for height, width in product(range(1, 10), repeat=2):
        shapes = (5, 2, height, width), (3, 2, kernel_size, kernel_size), (3,)
        inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
        torch.testing.assert_close(
            append_gradients(convolve(*inputs), inputs),
            append_gradients(conv2d(*inputs, padding=kernel_size // 2), inputs),
        )


@pytest.mark.parametrize("kernel_size", [3, 5])
def test_float32_is_within_1e_5_of_float64(kernel_size, winograd_calls):
    torch.manual_seed(0)
    layer = nn.Conv2d(64, 96, kernel_size, padding=kernel_size // 2)
    maps = torch.randn(8, 64, 14, 16).relu().requires_grad_()
    with WinogradConvolutions():
        actual = append_gradients(layer(maps).mul_(2), [maps, layer.weight])
    exact = append_gradients(layer.double()(maps.double()) * 2, [maps, layer.weight])
    assert winograd_calls == [(96, 64, kernel_size, kernel_size)]
    assert max(map(compute_relative_error, actual, exact)) < 1e-5


@pytest.mark.parametrize(
    "overrides",
    [
        {"stride": 2},
        {"padding": 0},
        {"padding": "same"},
        {"padding_mode": "reflect"},
        {"dilation": 2},
        {"groups": 2},
        {"kernel_size": (5, 3)},
        {"kernel_size": 1, "padding": 0},
        {"out_channels": 8},
    ],
    ids=str,
)
def test_ineligible_convolutions_use_torch(overrides, winograd_calls):
    defaults = {"in_channels": 128, "out_channels": 64, "kernel_size": 3, "padding": 1}
    layer, maps = nn.Conv2d(**defaults | overrides), torch.randn(16, 128, 8, 8)
    with WinogradConvolutions():
        actual = layer(maps)
    assert not winograd_calls
    assert torch.equal(actual, layer(maps))


def test_training_step_matches_torch_kernels(winograd_calls):
    hinton = ("model=hinton", "precision=float32", "dataset.image_size=16")
    expected = compute_first_gradients(*hinton, "model.fast_paths=[channels_last]")
    assert not winograd_calls
    actual = compute_first_gradients(*hinton)
    assert winograd_calls == [(64, 64, 5, 5)] * 2
    # Not 1e-5: rounding changes the argmax of a few near ties in max pooling.
    assert max(map(compute_relative_error, actual, expected)) < 1e-2
