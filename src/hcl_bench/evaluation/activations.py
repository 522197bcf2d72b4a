"""Extraction of layer outputs as one feature vector per sample, in bounded memory."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from hcl_bench.heads.classifiers import pool_features
from hcl_bench.heads.feature_hooks import FeatureHooks
from hcl_bench.heads.head import Head
from hcl_bench.heads.placement import resolve_head
from hcl_bench.heads.tracing import Trace, use_eval_mode
from hcl_bench.inputs import Inputs, call_model
from hcl_bench.models.layers import flatten_features

MAX_UNPOOLED_FEATURES = 2**16  # the size of ResNet18's first layers on CIFAR

BatchSource = Callable[[], Iterable[Inputs]]  # called once per pass


def make_layer_views(trace: Trace, layers: Sequence[str], pools: bool) -> list[Head]:
    """Return a view of each layer. With `pools`, sequences and very large maps are pooled."""
    if not pools:
        return [Head(layer, kind="plain") for layer in layers]
    views = []
    for layer in layers:
        shape = trace.get_layer(layer).shape
        is_pooled = len(shape) == 2 or math.prod(shape) > MAX_UNPOOLED_FEATURES
        views.append(resolve_head(Head(layer, kind="pooled" if is_pooled else "plain"), trace))
    return views


def get_feature_count(trace: Trace, view: Head) -> int:
    features = torch.empty(1, *trace.get_head_input_shape(view), device="meta")
    return _to_vectors(features, view).shape[1]


def iterate_batch_activations(
    trace: Trace, views: Sequence[Head], source: BatchSource
) -> Iterator[tuple[Head, Tensor]]:
    """Yield each view with its float32 vectors (B, D), batch by batch."""
    hooks = FeatureHooks(trace, views)
    for inputs in source():
        with use_eval_mode(trace.model):
            _, features = call_model(
                lambda *args, **kwargs: hooks.extract_features(trace.model, args, kwargs), inputs
            )
        for view in views:
            yield view, _to_vectors(features.pop(view.name), view).float()


def iterate_activations(
    trace: Trace, views: Sequence[Head], source: BatchSource, sample_count: int, max_floats: int
) -> Iterator[Tensor]:
    """Yield a (sample_count, D) matrix per view.

    Each pass over `source` collects as many views as fit in `max_floats`, and at least one.
    """
    pending = list(views)
    while pending:
        group = [pending.pop(0)]
        while pending and max_floats >= sample_count * sum(
            get_feature_count(trace, view) for view in (*group, pending[0])
        ):
            group.append(pending.pop(0))
        matrices, offsets = dict[Head, Tensor](), dict.fromkeys(group, 0)
        for view, vectors in iterate_batch_activations(trace, group, source):
            if view not in matrices:
                matrices[view] = vectors.new_empty(sample_count, vectors.shape[1])
            matrices[view][offsets[view] : offsets[view] + len(vectors)] = vectors
            offsets[view] += len(vectors)
        for view in group:
            yield matrices.pop(view)


def _to_vectors(features: Tensor, view: Head) -> Tensor:
    return flatten_features(pool_features(features) if view.kind == "pooled" else features)
