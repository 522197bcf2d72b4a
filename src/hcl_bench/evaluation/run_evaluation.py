"""Evaluation of a reported run. This is the only code that passes test data to a network."""

from collections.abc import Sequence

import torch

from hcl_bench.data.hierarchy import Level
from hcl_bench.data.splitting import sample_stratified
from hcl_bench.evaluation.activations import make_layer_views
from hcl_bench.evaluation.early_exit import compute_early_exit_curve, count_multiply_adds
from hcl_bench.evaluation.early_exit_forward import list_exits
from hcl_bench.evaluation.gdv import compute_class_distances
from hcl_bench.evaluation.latency import measure_exit_latencies
from hcl_bench.evaluation.layer_analysis import SampleSet, analyze_layers
from hcl_bench.evaluation.measurement import (
    EvaluationConfig,
    LayerMetrics,
    Measurement,
    pack_classes,
)
from hcl_bench.heads.head import FINE, OUTPUT, Head
from hcl_bench.heads.network import HeadedNetwork
from hcl_bench.heads.tracing import Trace
from hcl_bench.training.predictions import get_evaluation_batch_size, predict_split
from hcl_bench.training.splits import DeviceSplit, Split, Splits


def evaluate_run(
    network: HeadedNetwork,
    data: Splits,
    levels: Sequence[Level],
    plan: EvaluationConfig,
    batch_size: int,
) -> Measurement:
    """Evaluate in float32 at any training precision, so that a reloaded run reproduces it."""
    example, _ = next(data.train.iterate_batches(1))
    test = predict_split(network, data.test, batch_size)
    exits = []
    if list_exits(network):
        validation = predict_split(network, data.validation, batch_size)
        exits = compute_early_exit_curve(network, example, validation, test)
        exits = measure_exit_latencies(network, exits, data, batch_size)
    predicted = dict(zip(test.names, test.predicted.numpy(), strict=True))
    stored_outputs = [OUTPUT, *(head.name for head in network.heads if head.target != FINE)]
    return Measurement(
        test_acc=test.accuracy,
        train_acc=predict_split(network, data.train, batch_size).accuracy,
        multiply_adds=count_multiply_adds(network.backbone, network.backbone, example),
        layers=_evaluate_layers(Trace(network.backbone, example), data, levels, plan, batch_size),
        early_exit=exits,
        predictions={name: pack_classes(predicted[name]) for name in stored_outputs},
        head_parameters=sum(weight.numel() for weight in network.classifiers.parameters()),
    )


def _evaluate_layers(
    trace: Trace, data: Splits, levels: Sequence[Level], plan: EvaluationConfig, batch_size: int
) -> list[LayerMetrics]:
    def subsample(split: Split, size: int) -> Split:
        return split.select_samples(sample_stratified(split.labels.cpu().numpy(), size, plan.seed))

    def to_sample_set(split: Split) -> SampleSet:
        size = get_evaluation_batch_size(split, batch_size)
        return SampleSet(lambda: (x for x, _ in split.iterate_batches(size)), split.labels)

    gdv_split, probe_sets = subsample(data.test, plan.gdv_samples), []
    if size := plan.probe_samples:
        train, validation = subsample(data.train, size), subsample(data.validation, size // 2 or 1)
        probe_sets = [to_sample_set(split) for split in (train, validation, data.test)]
    views = make_layer_views(trace, plan.layers, plan.pools)
    gdv_set, num_classes = to_sample_set(gdv_split), trace.count_classes()
    hidden, accuracies = analyze_layers(trace, views, num_classes, gdv_set, probe_sets)
    (output,), _ = analyze_layers(trace, [Head("", kind="plain")], num_classes, gdv_set)
    rows = [
        *zip(plan.layers, hidden, map(accuracies.get, views), strict=True),
        (OUTPUT, output, None),
    ]
    if isinstance(gdv_split, DeviceSplit):  # other inputs, such as token ids, have no distances
        inputs = torch.cat([batch for batch, _ in gdv_split.iterate_batches(batch_size)])
        rows.insert(
            0, ("input", compute_class_distances(inputs, gdv_set.labels, num_classes), None)
        )
    return [
        LayerMetrics(
            layer,
            distances.compute_gdv(),
            {level.name: distances.merge_classes(level.parents).compute_gdv() for level in levels},
            distances.constant_fraction,
            probe_acc,
        )
        for layer, distances, probe_acc in rows
    ]
