"""Detection of a model that returns probabilities where the loss expects logits."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hcl_bench.errors import UserError
from hcl_bench.heads.tracing import get_main_tensor, use_eval_mode
from hcl_bench.inputs import Inputs, call_model, map_inputs

LINEAR_OPERATIONS = frozenset(
    "linear bilinear conv1d conv2d conv3d matmul __matmul__ mm addmm bmm einsum".split()
)
# The large scale outweighs any temperature. The small one does not overflow float16 or `exp`.
NOISE_SCALES = (10.0, -10.0, 1e12, -1e12)
MIN_PROBABILITY_RANGE = 0.1


class LinearOutputNoise(TorchFunctionMode):
    """Replaces the result of every linear operation with seeded noise times `scale`."""

    def __init__(self, scale: float) -> None:
        super().__init__()
        self.scale, self.generator = scale, torch.Generator().manual_seed(0)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if getattr(func, "__name__", None) not in LINEAR_OPERATIONS:
            return result
        noise = torch.randn(result.shape, generator=self.generator, device="cpu")
        return (self.scale * noise).to(result)


def validate_logit_output(model: nn.Module, example: Inputs) -> None:
    """Raise `UserError` if `model` returns probabilities. `example` is a batch of its inputs.

    Untrained logits can lie in [0, 1] too, but only probabilities stay in that range when the
    linear layers return extreme values. No weight, buffer or mode of `model` changes.
    """
    batch = map_inputs(lambda tensor: tensor[[0, 0]], example)
    with use_eval_mode(model):
        output = get_main_tensor(call_model(model, batch))
        if not isinstance(output, Tensor) or not _is_in_unit_interval(output):
            return
        outputs = [output.flatten()]
        for scale in NOISE_SCALES:
            # A model may reject such activations, which says nothing about its output.
            with suppress(Exception), LinearOutputNoise(scale):
                outputs.append(get_main_tensor(call_model(model, batch)).flatten())
    values = torch.cat(outputs)
    values = values[~values.isnan()]
    # The softmax of a single output is always 1.
    is_saturating = values.max() - values.min() > MIN_PROBABILITY_RANGE or values.min() == 1
    if is_saturating and _is_in_unit_interval(values):
        raise UserError(
            "the model returns probabilities in [0, 1], but the loss expects logits: "
            "remove its final softmax or sigmoid"
        )


def _is_in_unit_interval(values: Tensor) -> bool:
    margin = 1e-3  # models add an epsilon to probabilities
    return bool(((values >= 0) & (values <= 1 + margin)).all())
