"""Public API for attaching heads to a model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn

from hcl_bench.code_hashing import import_target
from hcl_bench.errors import UserError, format_list
from hcl_bench.heads.head import Head
from hcl_bench.heads.layer_discovery import find_hidden_layers
from hcl_bench.heads.output_check import validate_logit_output
from hcl_bench.heads.placement import resolve_head, select_layers
from hcl_bench.heads.tracing import Trace
from hcl_bench.inputs import Inputs
from hcl_bench.methods.hierarchical import Hierarchical
from hcl_bench.methods.method import Method
from hcl_bench.methods.supervised import SupervisedNetwork
from hcl_bench.settings.constraints import (
    LossWeights,
    NonNegativeFloat,
    UnitInterval,
    validate_value,
)
from hcl_bench.settings.registry import get_builtin_variants, infer_method_target
from hcl_bench.settings.schema import HeadKind


def attach_heads(
    model: nn.Module,
    layers: Sequence[str] | None,
    example: Inputs,
    *,
    method: str | Method = "hcl",
    lam: float | Sequence[float] | None = None,
    kind: str = "auto",
    coarse: Mapping[str, Sequence[int]] | None = None,
    alpha: float | None = None,
    l2: float = 0.0,
    sample_count: int | None = None,
) -> SupervisedNetwork:
    """Wrap `model`, which is shared and not modified, with a head on each of `layers`.

    `layers` are names from `model.named_modules()`, or None to discover them. `example` is a batch
    of inputs: a tensor, or a tuple or dict of tensors. `method` is a variant name or a `Method`,
    and `lam` weights the head losses. `kind` is plain, slow, scaled, pooled or auto (pooled for
    token sequences, else scaled).

    `coarse` maps a layer to the group index of each class, for a head that predicts groups. `alpha`
    selects the gradient rule of `Hierarchical`, and `l2` its penalty on the weights of `layers`.
    `sample_count` is the size of the training set, for a method with state for each sample.
    """
    lam = None if lam is None else np.asarray(lam, dtype=float).tolist()
    for name, value, annotation in (
        ("lam", lam, LossWeights | None),
        ("kind", kind, HeadKind),
        ("alpha", alpha, UnitInterval | None),
        ("l2", l2, NonNegativeFloat),
    ):
        validate_value(name, value, annotation)
    trace = Trace(model, example)
    validate_logit_output(model, example)
    definition = {} if isinstance(method, Method) else _get_variant_definition(method)
    placement = definition.get("layers")
    if placement not in ("last", "thirds"):  # other values refer to a study's settings
        placement = "auto"
    if layers is None:
        layers = select_layers(placement, "auto", find_hidden_layers(trace))
    layers = [layers] if isinstance(layers, str) else [str(layer) for layer in layers]

    heads = {layer: resolve_head(Head(layer, kind=kind), trace) for layer in layers}
    for name, groups in (coarse or {}).items():
        layer, parents = str(name), tuple(int(group) for group in groups)
        if layer not in heads:
            raise UserError(f"coarse names {layer}, which is not among the layers {layers}")
        if len(parents) != trace.count_classes() or min(parents) < 0:
            raise UserError(
                f"coarse[{layer!r}] must give a group, numbered from 0, to each of the "
                f"{trace.count_classes()} classes"
            )
        heads[layer] = replace(heads[layer], target="coarse", parents=parents)

    candidate_heads = [heads[layer] for layer in (layers[-1:] if placement == "last" else layers)]
    method = _create_method(method, definition, lam, alpha, l2)
    network = SupervisedNetwork(trace, method.heads(candidate_heads), method)
    network.check_loss()
    try:
        network.initialize_state(sample_count)
    except TypeError as error:  # check_loss has built a state for a given sample_count
        raise UserError(
            f"sample_count is {sample_count}, but {type(method).__name__}.build_state needs the "
            "number of training samples"
        ) from error
    return network


def _get_variant_definition(name: str) -> dict[str, Any]:
    """Return a built-in variant. Variants with coarse targets are selected by `coarse` instead."""
    variants = get_builtin_variants()
    names = [
        key
        for key, variant in variants.items()
        if "coarse" not in variant.get("targets", ()) and not variant.get("match_compute")
    ]
    if name not in names:
        raise UserError(f"method is {name}, but must be a Method or one of {format_list(names)}")
    return variants[name]


def _create_method(
    method: str | Method, definition: dict[str, Any], lam: Any, alpha: float | None, l2: float
) -> Method:
    if alpha is not None:
        if method != "hcl":
            raise UserError(f"alpha selects Hierarchical, so it conflicts with method={method!r}")
        return Hierarchical(alpha=alpha, l2=l2, branch_weight=1.0 if lam is None else lam)
    if isinstance(method, Method):
        if lam is not None:
            raise UserError(
                f"pass lam to the method's constructor: {type(method).__name__}(lam=...)"
            )
        return method
    method_class = import_target("method", str(infer_method_target(definition)))
    return (
        method_class(lam=lam)
        if lam is not None and "lam" in method_class.model_fields
        else method_class()
    )
