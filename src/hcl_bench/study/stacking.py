"""Deciding which trials of a search train together as one stacked model."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from torch import nn

from hcl_bench.execution.task import Task
from hcl_bench.execution.workload import Workload
from hcl_bench.models.fused_conv_pool import ConvolveAndPool

# On a CPU, stacking saves Python overhead and no arithmetic, so it pays for small dense networks
# (`make bench ARGS=tuned`). Convolutions gain only in `ConvolveAndPool`, which has a vmap rule.
STACKABLE_LAYERS = (nn.Linear, nn.BatchNorm1d, nn.LayerNorm)
MAX_STEP_MULTIPLY_ADDS = 2**25
MIN_STACK_SIZE, MAX_STACK_SIZE = 2, 8


def is_stackable(workload: Workload, backbone: nn.Module) -> bool:
    """Return True if stacking pays. No timing decides this, since stacking changes the rounding."""
    settings, hardware = workload.settings, workload.hardware
    layers = {module for module in backbone.modules() if list(module.parameters(recurse=False))}
    # A run that stopped early stays in its stack, which costs more than stacked convolutions save.
    if hardware.channels_last and not settings.recipe.patience:
        layers -= {m[0] for m in backbone.modules() if isinstance(m, ConvolveAndPool)}
    parameter_count = sum(parameter.numel() for parameter in backbone.parameters())
    return (
        settings.stack_trials
        and (hardware.device.type, hardware.precision) == ("cpu", "float32")
        and all(isinstance(layer, STACKABLE_LAYERS) for layer in layers)
        and parameter_count * max(settings.recipe.batch_size, 32) <= MAX_STEP_MULTIPLY_ADDS
    )


def form_stacks(tasks: Sequence[Task]) -> list[tuple[Task, ...]]:
    """Group a search round's tasks that differ only in lr, weight decay and method floats."""
    groups = defaultdict(list)
    for task in tasks:
        method, heads, recipe = task.config.method, task.config.heads, task.config.recipe
        structure = [None if type(value) is float and value else value for _, value in method]
        groups[repr((structure, heads, replace(recipe, lr=1.0, weight_decay=0.0)))].append(task)
    return [
        tuple(group[index] for index in indices)
        for group in groups.values()
        if len(group) >= MIN_STACK_SIZE
        for indices in np.array_split(range(len(group)), math.ceil(len(group) / MAX_STACK_SIZE))
    ]
