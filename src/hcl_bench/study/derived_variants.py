"""Variants that are derived from others: layer ablations, and the control `equal_compute`."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch

from hcl_bench.code_hashing import get_target_name
from hcl_bench.errors import UserError
from hcl_bench.execution.task import TrialConfig
from hcl_bench.execution.workload import Workload
from hcl_bench.files import compute_digest
from hcl_bench.heads.tracing import Trace, use_eval_mode
from hcl_bench.inputs import call_model
from hcl_bench.methods.supervised import SupervisedNetwork
from hcl_bench.settings.points import Point
from hcl_bench.settings.schema import Settings
from hcl_bench.storage.flop_cache import read_flop_count, write_flop_count
from hcl_bench.storage.serialization import serialize
from hcl_bench.study.revisions import compute_model_key
from hcl_bench.study.variants import ResolvedVariant


def add_ablations(
    variants: dict[str, ResolvedVariant], settings: Settings
) -> dict[str, ResolvedVariant]:
    """Return `variants`, each followed by its layer ablations."""
    expanded: dict[str, ResolvedVariant] = {}
    for name, variant in variants.items():
        ablations = _iterate_ablations(variant) if settings.variant[name].ablate_layers else []
        expanded |= {derived.name: derived for derived in (variant, *ablations)}
    return expanded


def assign_compute(
    variants: dict[str, ResolvedVariant], workload: Workload, trace: Trace, model_hash: str | None
) -> dict[str, ResolvedVariant]:
    """Return `variants` with their FLOPs, and with the equal-compute controls lengthened."""
    settings = workload.settings
    model_key = [compute_model_key(workload), model_hash, sorted(settings.model.fast_paths)]
    counted = {}
    for name, variant in variants.items():
        sample_flops = _load_or_count_flops(variant, trace, settings, model_key)
        counted[name] = replace(variant, sample_flops=sample_flops)
    for name in settings.variants:
        if settings.variant[name].match_compute:
            counted[name] = _match_compute(counted[name], list(counted.values()))
    return counted


def _iterate_ablations(variant: ResolvedVariant) -> Iterator[ResolvedVariant]:
    """Yield `variant` with each layer's heads alone, and with the heads of all other layers."""
    layers = list(dict.fromkeys(head.layer for head in variant.offered_heads))
    if len(layers) < 2:
        raise UserError(
            f"variant.{variant.name}.ablate_layers is true, but needs heads on two or more layers"
        )
    for mode in ("only", "without") if len(layers) > 2 else ("only",):  # of two, these coincide
        for layer in layers:
            heads = [h for h in variant.offered_heads if (h.layer == layer) == (mode == "only")]
            name = f"{variant.name} {mode} {layer}"
            yield replace(variant, name=name, offered_heads=tuple(heads), ablation=(mode, layer))


def _load_or_count_flops(
    variant: ResolvedVariant, trace: Trace, settings: Settings, model_key: object
) -> int:
    config = variant.get_config(variant.space.center)
    method_key = [get_target_name(variant.method), variant.code_hash, repr(config.method)]
    key = compute_digest([model_key, method_key, list(map(serialize, config.heads))])
    if (sample_flops := read_flop_count(settings.output_dir, key)) is None:
        sample_flops = _count_flops(config, trace)
        if not settings.dry_run:
            write_flop_count(settings.output_dir, key, sample_flops)
    return sample_flops


def _count_flops(config: TrialConfig, trace: Trace) -> int:
    """Count the FLOPs of the convolutions and matrix products in training on one sample."""
    from torch.utils.flop_counter import FlopCounterMode  # it imports Triton and torch._dynamo

    network = SupervisedNetwork(trace, config.heads, config.method)
    parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    with use_eval_mode(network), torch.enable_grad(), FlopCounterMode(display=False) as counter:
        logits = call_model(network, trace.example)
        outputs = [output.sum() for output in (logits.final, *logits.hidden.values())]
        if trainable_outputs := [output for output in outputs if output.requires_grad]:
            torch.autograd.grad(trainable_outputs, parameters, allow_unused=True)
    return counter.get_total_flops() * config.method.view_count // len(logits.final)


def _match_compute(control: ResolvedVariant, variants: list[ResolvedVariant]) -> ResolvedVariant:
    """Give `control` at least the training FLOPs of the costliest variant that is no control."""
    if "epochs" in control.axes:
        raise UserError(f"variant {control.name} sets its own epochs, so grid.epochs must be unset")
    max_flops = max(
        variant.sample_flops * variant.get_config(variant.space.center).recipe.epochs
        for variant in variants
        if variant is control or not variant.is_control
    )
    epochs = math.ceil(max_flops / max(1, control.sample_flops))
    return replace(control, values=Point(control.values, epochs=max(1, epochs)))
