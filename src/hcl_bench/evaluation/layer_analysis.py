"""GDV and linear probe accuracy by layer, for both stored runs and `analyze`."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hcl_bench.data.splitting import hold_out
from hcl_bench.evaluation.activations import (
    BatchSource,
    get_feature_count,
    iterate_activations,
    iterate_batch_activations,
    make_layer_views,
)
from hcl_bench.evaluation.gdv import ClassDistances, compute_class_distances
from hcl_bench.evaluation.probes import fit_ridge
from hcl_bench.heads.head import Head
from hcl_bench.heads.layer_discovery import find_hidden_layers
from hcl_bench.heads.tracing import Trace
from hcl_bench.inputs import (
    Inputs,
    bind_inputs,
    map_inputs,
)

MAX_ACTIVATION_FLOATS = 2**29  # 2 GB, exceeded only if a single layer needs more
TEST_FRACTION, VALIDATION_FRACTION = 0.3, 0.2  # of all samples, and then of the remainder


class SampleSet(NamedTuple):
    """The samples of `source` at `indices`."""

    source: BatchSource
    labels: Tensor  # of all samples of `source`
    indices: np.ndarray | slice = slice(None)


class LoaderSample(NamedTuple):
    """A uniform random sample of a loader, in batches."""

    batches: list[Inputs]
    labels: np.ndarray  # class indices
    metadata_keys: list[str]  # of the fields that are not inputs


class LayerScores(NamedTuple):
    """One row of the table that `analyze` returns."""

    layer: str
    gdv: float
    probe_acc: float
    dead_share: float
    depth: float  # the fraction of weight layers up to this layer
    features: int
    is_pooled: bool
    samples: int
    scored_samples: int  # the size of the probe's test set


def analyze_layers(
    trace: Trace,
    views: Sequence[Head],
    num_classes: int,
    gdv_set: SampleSet,
    probe_sets: Sequence[SampleSet] = (),
) -> tuple[list[ClassDistances], dict[Head, float]]:
    """Return the class distances of each view on `gdv_set`, and its probe accuracy in percent.

    `probe_sets` is the train, validation and test set, or empty to fit no probes. Sets with the
    same source share its activations. The test set is streamed, so it can have any size.
    """
    sample_sets = [gdv_set, *probe_sets[:2]]
    sample_counts = {samples.source: len(samples.labels) for samples in sample_sets}
    max_floats = MAX_ACTIVATION_FLOATS // len(sample_counts)
    streams = {
        source: iterate_activations(trace, views, source, sample_count, max_floats)
        for source, sample_count in sample_counts.items()
    }
    distances, probes = [], {}
    for view in views:
        matrices = {source: next(stream) for source, stream in streams.items()}
        gdv_data, *probe_data = (
            (matrices[source][indices], labels[indices].to(matrices[source].device))
            for source, labels, indices in sample_sets
        )
        distances.append(compute_class_distances(*gdv_data, num_classes))
        if probe_data:
            probes[view] = fit_ridge(*probe_data[0], *probe_data[1], num_classes)
        del gdv_data, probe_data  # free this layer before the next pass
        matrices.clear()
    return distances, _score_probes(trace, probes, probe_sets[2]) if probes else {}


def _score_probes(
    trace: Trace, probes: dict[Head, tuple[Tensor, Tensor]], test_set: SampleSet
) -> dict[Head, float]:
    predictions = defaultdict(list)
    for view, vectors in iterate_batch_activations(trace, list(probes), test_set.source):
        weight, bias = probes[view]
        predictions[view].append((vectors @ weight + bias).argmax(dim=1))
    accuracies = {}
    for view, batches in predictions.items():
        is_correct = (torch.cat(batches).cpu() == test_set.labels.cpu())[test_set.indices]
        accuracies[view] = 100 * int(is_correct.sum()) / len(is_correct)
    return accuracies


def score_layers(
    model: nn.Module, sample: LoaderSample, layers: Sequence[str] | None, seed: int
) -> Iterator[LayerScores]:
    """Yield the scores of `layers`: GDV on all of `sample`, and probes on a random split of it."""
    device = next((weight.device for weight in model.parameters()), None)

    def iterate_batches() -> Iterator[Inputs]:
        for batch in sample.batches:
            inputs = bind_inputs(model, batch, sample.metadata_keys)
            yield map_inputs(lambda tensor: tensor.to(device), inputs)

    trace = Trace(model, next(iterate_batches()))
    views = make_layer_views(trace, layers or find_hidden_layers(trace), pools=True)
    indices = np.arange(len(sample.labels))
    remainder, test = hold_out(indices, sample.labels, indices, TEST_FRACTION, seed)
    train, validation = hold_out(remainder, sample.labels, indices, VALIDATION_FRACTION, seed)
    gdv_set = SampleSet(iterate_batches, torch.from_numpy(sample.labels))
    probe_sets = [gdv_set._replace(indices=split) for split in (train, validation, test)]
    num_classes = int(sample.labels.max()) + 1
    layer_distances, accuracies = analyze_layers(trace, views, num_classes, gdv_set, probe_sets)
    for view, distances in zip(views, layer_distances, strict=True):
        yield LayerScores(
            layer=view.layer,
            gdv=distances.compute_gdv(),
            probe_acc=accuracies[view],
            dead_share=distances.constant_fraction,
            depth=trace.get_depth(view.layer) / max(1, len(trace.weight_layer_ends)),
            features=get_feature_count(trace, view),
            is_pooled=view.kind == "pooled",
            samples=len(indices),
            scored_samples=len(test),
        )
