"""Discovery of a model's hidden layers, from timm's `feature_info` or from its module tree."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from torch import nn

from hcl_bench.errors import UserError, format_list
from hcl_bench.heads.tracing import Trace

MAX_LAYERS = 8
MAX_STAGE_FRACTION = 0.5  # of the network's depth; two weight layers are always allowed


def find_hidden_layers(trace: Trace) -> list[str]:
    """Return the last module of each stage: a child with weights and its weightless successors."""
    if len(declared := _get_declared_layers(trace)) >= 2:
        return _subsample_layers(trace, declared)
    for depth in range(4):
        modules = list(_iterate_submodules(trace, "", depth))
        if len(_find_stage_ends(trace, modules)) >= 2:
            break

    # Split a module with most of the depth, such as a transformer's encoder, into its blocks.
    max_stage_depth, is_split = max(2, MAX_STAGE_FRACTION * _count_weight_layers(trace, "")), False
    while oversized := [
        p
        for p in modules
        if _count_weight_layers(trace, p) > max_stage_depth and _is_splittable(trace, p)
    ]:
        modules = [
            inner
            for p in modules
            for inner in (_iterate_submodules(trace, p, 0) if p in oversized else [p])
        ]
        is_split = True
    layers = _find_stage_ends(trace, modules)
    layers = _subsample_layers(trace, layers) if is_split else layers

    depths = [0, *(trace.get_depth(layer) for layer in layers), _count_weight_layers(trace, "")]
    if not layers or max(b - a for a, b in pairwise(depths)) > max_stage_depth:
        raise UserError(
            f"the discovered layers ({format_list(layers) or 'none'}) do not span the network: "
            f"specify layers from {format_list(trace.list_usable_layers(), 60)}"
        )
    return layers


def _get_declared_layers(trace: Trace) -> list[str]:
    """Return the usable layers in timm's `feature_info`."""
    info = getattr(trace.model, "feature_info", ())
    names = [stage["module"] for stage in getattr(info, "info", info)]
    return [name for name in dict.fromkeys(names) if name and not trace.get_layer_error(name)]


def _iterate_submodules(trace: Trace, parent: str, depth: int) -> Iterator[str]:
    for child, module in trace.model.get_submodule(parent).named_children():
        name = f"{parent}.{child}".lstrip(".")
        if trace.get_layer_error(name):  # such as a ModuleList, or an encoder that returns a dict
            yield from _iterate_submodules(trace, name, depth)
        elif depth and isinstance(module, nn.Sequential | nn.TransformerEncoder):
            yield from list(_iterate_submodules(trace, name, depth - 1)) or [name]
        else:
            yield name


def _is_splittable(trace: Trace, name: str) -> bool:
    return any(_has_weights(trace, child) for child in _iterate_submodules(trace, name, 0))


def _find_stage_ends(trace: Trace, modules: Sequence[str]) -> list[str]:
    modules = sorted(modules, key=lambda name: trace.calls[name][0].start)
    starts = [i for i, name in enumerate(modules) if _has_weights(trace, name)]
    # The last stage of a classifier is its output layer, not a hidden layer.
    ends = [*starts[1:], len(modules)] if starts and not trace.returns_logits else starts[1:]
    return [modules[end - 1] for end in ends]


def _subsample_layers(trace: Trace, layers: list[str]) -> list[str]:
    """Return at most `MAX_LAYERS` layers, evenly spaced in depth and ending at the last."""
    if len(layers) <= MAX_LAYERS:
        return layers
    depths = {layer: trace.get_depth(layer) for layer in layers}
    steps = [depths[layers[-1]] * (i + 1) / MAX_LAYERS for i in range(MAX_LAYERS)]
    nearest = (min(reversed(layers), key=lambda layer: abs(depths[layer] - step)) for step in steps)
    return list(dict.fromkeys(nearest))


def _count_weight_layers(trace: Trace, name: str) -> int:
    call = trace.calls[name][0]
    return sum(call.start < end <= call.end for end in trace.weight_layer_ends)


def _has_weights(trace: Trace, name: str) -> bool:
    return any(weight.dim() > 1 for weight in trace.model.get_submodule(name).parameters())
