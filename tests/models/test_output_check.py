"""A model that returns probabilities is rejected, and one that returns logits is not."""

from copy import deepcopy

import pytest
import torch
from support import are_tensors_equal
from torch import nn

from hcl_bench import compare
from hcl_bench.errors import UserError
from hcl_bench.heads.output_check import validate_logit_output

PROBABILITY_FUNCTIONS = {
    "softmax_module": nn.Softmax(dim=1),
    "sigmoid_module": nn.Sigmoid(),
    "softmax_function": lambda x: nn.functional.softmax(x, dim=-1),
    "squeezed_sigmoid": lambda x: torch.sigmoid(x).squeeze(),
    "clamped_sigmoid": lambda x: x.sigmoid().clamp(1e-6, 1 - 1e-6),
    "sigmoid_and_complement": lambda x: torch.cat([1 - x.sigmoid(), x.sigmoid()], dim=1),
    "softmax_with_temperature": lambda x: (x / 1000).softmax(1),
    "explicit_softmax": lambda x: x.exp() / x.exp().sum(1, keepdim=True),
    "tuple": lambda x: (x.softmax(1), x),
}
LOGIT_FUNCTIONS = {
    "identity": lambda x: x,
    "log_softmax": nn.LogSoftmax(dim=1),
    "relu": nn.ReLU(),
    "softplus": nn.Softplus(),
    "tanh": nn.Tanh(),
    "small_non_negative": lambda x: 1e-5 * x.abs(),
    "zero_gain": lambda x: 0 * x,
    "sigmoid_gate": lambda x: x * x.sigmoid(),
}


class Classifier(nn.Module):
    def __init__(self, width, activation):
        super().__init__()
        self.hidden = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Sigmoid())
        self.output, self.activation = nn.Linear(8, width), activation

    def forward(self, inputs):
        return self.activation(self.output(self.hidden(inputs)))


@pytest.mark.parametrize("name", PROBABILITY_FUNCTIONS)
@pytest.mark.parametrize("width", [1, 2, 100])
def test_probability_output_is_rejected(name, width):
    model = Classifier(width, PROBABILITY_FUNCTIONS[name]).requires_grad_(False)
    with pytest.raises(UserError, match=r"returns probabilities.*expects logits"):
        validate_logit_output(model, torch.zeros(1, 4))


@pytest.mark.parametrize("name", LOGIT_FUNCTIONS)
@pytest.mark.parametrize(("width", "bias"), [(1, 0.0), (1, 0.5), (2, 0.5), (10, 0.1)])
def test_logits_that_start_in_unit_interval_are_accepted_without_side_effects(name, width, bias):
    model = Classifier(width, LOGIT_FUNCTIONS[name])
    nn.init.zeros_(model.output.weight)
    nn.init.constant_(model.output.bias, bias)
    state, random_state = deepcopy(model.state_dict()), torch.get_rng_state()
    validate_logit_output(model, torch.zeros(1, 4))
    assert are_tensors_equal(state, model.state_dict())
    assert model.training
    assert torch.equal(random_state, torch.get_rng_state())


def test_study_rejects_probability_output_before_training(tmp_path):
    data = torch.randn(60, 4), torch.arange(60) % 2
    with pytest.raises(UserError, match="returns probabilities"):
        compare(lambda: Classifier(1, nn.Sigmoid()), data, budget="smoke", device="cpu")
    assert not list(tmp_path.glob("outputs/runs/*"))
