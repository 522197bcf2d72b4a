"""Construction of the `Output`s that a method's loss receives."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.utils._pytree import tree_map_only

from hcl_bench.heads.head import OUTPUT
from hcl_bench.heads.network import HeadedNetwork, Logits
from hcl_bench.methods.method import HeadOutput, Output, compute_weighted_mean


class Targets(NamedTuple):
    """The labels of a batch, and the options of `cross_entropy`."""

    labels: Tensor
    sample_indices: Tensor | None = None
    label_smoothing: float = 0.0
    class_weights: Tensor | None = None
    ignore_index: int | None = None


def concatenate_copies(tensors: Any, count: int) -> Any:
    """Repeat each tensor in the nested structure `tensors` along the batch axis."""
    return tree_map_only(Tensor, lambda tensor: torch.cat([tensor] * count), tensors)


def select_view(tensors: Any, index: int, view_count: int) -> Any:
    """Return the rows of view `index` from each tensor in the nested structure `tensors`."""
    return tree_map_only(Tensor, lambda tensor: tensor.chunk(view_count)[index], tensors)


def build_outputs(
    network: HeadedNetwork, logits: Logits, targets: Targets, view_count: int, has_views: bool
) -> tuple[Output, list[HeadOutput]]:
    """Return the final output and those of the heads. Without `has_views`, all views are equal."""
    batch = (logits.final, logits.hidden, logits.features, targets.labels, targets.sample_indices)
    if view_count == 1:
        final, *hidden = _build_batch_outputs(network, targets, *batch)
        return final, hidden
    batch = batch if has_views else concatenate_copies(batch, view_count)
    views = [
        _build_batch_outputs(network, targets, *select_view(batch, index, view_count))
        for index in range(view_count)
    ]
    final, *hidden = (
        replace(output, views=tuple(output_views))
        for output, *output_views in zip(
            _build_batch_outputs(network, targets, *batch), *views, strict=True
        )
    )
    return final, hidden


def _build_batch_outputs(
    network: HeadedNetwork,
    options: Targets,
    final: Tensor,
    hidden: dict[str, Tensor],
    features: dict[str, Tensor],
    labels: Tensor,
    sample_indices: Tensor | None,
) -> list[Any]:
    smoothing, class_weights = options.label_smoothing, options.class_weights
    is_labeled = None  # (B,)
    if options.ignore_index is not None and not labels.is_floating_point():
        labels = labels.reshape(-1)
        is_labeled = labels != options.ignore_index
        labels = labels.where(is_labeled, 0)
    pairs = network.pair_with_labels(Logits(final, hidden), labels)
    fine_labels, sample_weights = pairs[OUTPUT][1], is_labeled
    is_soft = fine_labels.dim() == 2
    if class_weights is not None:
        weights = fine_labels @ class_weights if is_soft else class_weights[fine_labels]
        sample_weights = weights if is_labeled is None else weights * is_labeled

    def compute_cross_entropy(x: Tensor, y: Tensor, is_coarse: bool) -> Tensor:
        if is_coarse and sample_weights is not None:  # a sample has its fine class's weight
            losses = cross_entropy(x, y, label_smoothing=smoothing, reduction="none")
            return compute_weighted_mean(losses, sample_weights)
        y = y if is_labeled is None else y.where(is_labeled, -100)
        if smoothing and class_weights is not None and not is_soft:
            # Here reduction="mean" calls masked_select, which a CUDA graph cannot capture.
            total = cross_entropy(x, y, class_weights, label_smoothing=smoothing, reduction="sum")
            return total / sample_weights.sum()  # type: ignore[union-attr]
        return cross_entropy(x, y, class_weights, label_smoothing=smoothing)

    def make_fields(name: str, is_coarse: bool = False) -> dict[str, Any]:
        if name in pairs:
            x, y = pairs[name]
            loss = compute_cross_entropy(x, y, is_coarse)
        else:  # not a classifier
            dtype = torch.promote_types(hidden[name].dtype, torch.float32)
            x, y, loss = hidden[name].to(dtype), fine_labels, None
        return {
            "logits": x,
            "labels": y,
            "cross_entropy": loss,
            "sample_weights": sample_weights,
            "sample_indices": sample_indices,
        }

    return [
        Output(**make_fields(OUTPUT)),
        *(
            HeadOutput(
                **make_fields(head.name, bool(head.parents)),
                head=head,
                layer=network.backbone.get_submodule(head.layer),
                features=features.get(head.name),
            )
            for head in network.heads
            if head.name in hidden
        ),
    ]
