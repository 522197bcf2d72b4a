"""LeNet-5 under `torch.vmap`, against each member's own forward and backward pass."""

import pytest
import torch
from torch.func import functional_call, stack_module_state, vmap

from hcl_bench.models.lenet5 import LeNet5


def make_images(shape):
    images = torch.randn(35, *shape).to(memory_format=torch.channels_last)  # two sample chunks
    images[:, :, :8] = 1  # a flat background, whose pooling windows are tied
    return images


def run_stacked(models, images):
    """Return the logits and each parameter's gradient, all with the members on the first axis."""
    parameters, _ = stack_module_state(models)
    logits = vmap(lambda tensors: functional_call(models[0], tensors, images))(parameters)
    return logits, *torch.autograd.grad(logits.square().sum(), list(parameters.values()))


@pytest.mark.parametrize(
    ("shape", "member_count"),
    [((3, 32, 32), 4), ((1, 28, 28), 2), ((3, 35, 37), 3), ((2, 9, 40), 1)],
)
def test_stacked_lenet5_matches_each_member(shape, member_count):
    models = [LeNet5(shape, 10).double() for _ in range(member_count)]
    images = make_images(shape).double()
    stacked = run_stacked(models, images)
    for index, model in enumerate(models):
        logits = model(images)
        expected = logits, *torch.autograd.grad(logits.square().sum(), list(model.parameters()))
        torch.testing.assert_close([tensor[index] for tensor in stacked], expected)


def test_nan_in_one_member_changes_no_digit_of_the_others():
    models, images = [LeNet5((3, 32, 32), 10) for _ in range(3)], make_images((3, 32, 32))
    expected = run_stacked(models, images)
    models[1].conv1[0].weight.detach().fill_(torch.nan)
    stacked = run_stacked(models, images)
    assert stacked[0][1].isnan().all()
    assert all(torch.equal(a[::2], b[::2]) for a, b in zip(stacked, expected, strict=True))
