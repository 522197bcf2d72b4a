"""Selection of the layers, targets and kinds of heads."""

from collections.abc import Sequence
from dataclasses import replace

from hcl_bench.heads.head import Head
from hcl_bench.heads.tracing import Trace

Target = tuple[str, tuple[int, ...] | None]  # a name and, if it is coarse, each class's group


def select_layers(
    requested: str | Sequence[str], default: str | Sequence[str], hidden: Sequence[str]
) -> Sequence[str]:
    """Resolve a variant's `layers` (`requested`), given the `heads.layers` setting (`default`)."""
    if requested == "auto":
        return hidden[:-1] or hidden  # the last one feeds a linear classifier already
    if requested == "last":
        return hidden[-1:]
    if requested == "thirds":
        layers = select_layers(default, "auto", hidden)
        return list(dict.fromkeys(layers[len(layers) * third // 3] for third in (1, 2)))
    return requested


def resolve_head(head: Head, trace: Trace) -> Head:
    """Set `channels_last`, and resolve kind=auto: pooled for token sequences, else scaled."""
    layer = trace.get_layer(head.layer)
    auto_kind = "pooled" if len(layer.shape) == 2 and layer.are_channels_last else "scaled"
    return replace(
        head,
        kind=auto_kind if head.kind == "auto" else head.kind,
        channels_last=len(layer.shape) == 3 and layer.are_channels_last,
    )


def assign_targets(layers: Sequence[str], targets: Sequence[Target], kind: str) -> list[Head]:
    """Pair `layers` with `targets` in order, repeating items of the shorter list evenly."""
    count = max(len(layers), len(targets)) if targets else 0
    return [
        Head(layers[i * len(layers) // count], *targets[i * len(targets) // count], kind=kind)
        for i in range(count)
    ]
