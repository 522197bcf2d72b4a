"""Early exit at the first head above a confidence threshold: accuracy against multiply-adds."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from hcl_bench.evaluation.early_exit_forward import list_exits
from hcl_bench.evaluation.measurement import ExitPoint
from hcl_bench.heads.head import OUTPUT
from hcl_bench.heads.network import HeadedNetwork
from hcl_bench.heads.tracing import use_eval_mode
from hcl_bench.inputs import Inputs, call_model, map_inputs
from hcl_bench.training.predictions import Predictions

TOLERANCES = (0.0, 0.5, 1.0, 2.0, 5.0, 10.0)  # allowed validation accuracy drop, in points
UNREACHABLE_THRESHOLD = 1.01
THRESHOLDS = [
    UNREACHABLE_THRESHOLD,
    *(1 - 10 ** -(exponent / 40) for exponent in range(160, -1, -1)),
]


def compute_early_exit_curve(
    network: HeadedNetwork, example: Inputs, validation: Predictions, test: Predictions
) -> list[ExitPoint]:
    """Select the cheapest threshold per tolerance on `validation`, and evaluate it on `test`."""
    exits = list_exits(network)
    cost = {
        name: count_multiply_adds(network, partial(_forward_to_exit, network, name), example)
        for name in exits
    }
    cost[OUTPUT] = count_multiply_adds(network, network, example)
    cost = dict(sorted(cost.items(), key=lambda item: (item[0] == OUTPUT, item[1])))

    candidates = [
        (*simulate_early_exit(validation, cost, threshold), threshold) for threshold in THRESHOLDS
    ]
    curve = []
    for tolerance in TOLERANCES:
        allowed = [
            candidate for candidate in candidates if candidate[0] >= candidates[0][0] - tolerance
        ]
        threshold = min(allowed, key=lambda candidate: candidate[1])[2]
        curve.append(ExitPoint(tolerance, threshold, *simulate_early_exit(test, cost, threshold)))
    return curve


def _forward_to_exit(network: HeadedNetwork, name: str, *args: Any, **kwargs: Any) -> None:
    """Run the backbone up to head `name`, and all classifiers up to and including that head."""
    _, features = network.feature_hooks.extract_features(
        network.backbone, args, kwargs, stop_at=name
    )
    for head, classifier in zip(network.heads, network.classifiers, strict=True):
        if head.name in features and head.name in network.output_names:
            classifier(features[head.name])


def simulate_early_exit(
    predictions: Predictions, cost: dict[str, int], threshold: float
) -> tuple[float, float]:
    """Return accuracy and mean cost. `cost` lists the exits in order; the last takes any sample."""
    rows = [predictions.names.index(name) for name in cost]
    is_confident = predictions.confidence[rows] >= threshold  # (exits, N)
    is_confident[-1] = True
    exit_indices = is_confident.T.contiguous().byte().argmax(dim=1)
    correct = predictions.correct[rows].gather(0, exit_indices[None])
    costs = torch.tensor(list(cost.values()), dtype=torch.float64)
    return 100 * int(correct.sum()) / len(exit_indices), float(costs[exit_indices].mean())


def count_multiply_adds(
    module: torch.nn.Module, forward: Callable[..., Any], example: Inputs
) -> int:
    """Count the multiply-adds per sample in the convolutions and matrix products of `forward`."""
    from torch.utils.flop_counter import FlopCounterMode  # it imports Triton and torch._dynamo

    with use_eval_mode(module), FlopCounterMode(display=False) as counter:
        # Batch size 2, because a model that calls squeeze() fails at batch size 1.
        call_model(forward, map_inputs(lambda tensor: tensor[[0, 0]], example))
    return counter.get_total_flops() // 4
