"""Validation of settings against the data and the model, before anything trains."""

from torch import nn

from hcl_bench.data.dataset import Dataset
from hcl_bench.errors import UserError, format_list
from hcl_bench.evaluation.activations import get_feature_count, make_layer_views
from hcl_bench.evaluation.measurement import EvaluationConfig
from hcl_bench.heads.layer_discovery import find_hidden_layers
from hcl_bench.heads.tracing import Trace
from hcl_bench.methods.supervised import SupervisedNetwork
from hcl_bench.settings.points import Point
from hcl_bench.settings.schema import Settings
from hcl_bench.study.variants import ResolvedVariant

MAX_LAYER_BYTES = 8 * 10**9


def validate_input_kind(dataset: Dataset) -> None:
    if dataset.spec.tokenizer and not (dataset.is_text or dataset.is_given):
        raise UserError(f"model=huggingface needs text, and {dataset.name} is not text")
    if dataset.spec.image_size and len(dataset.input_shape) == 1:
        raise UserError(f"this model needs images, and {dataset.name} has none: use model=mlp")


def validate_independent_weights(first: nn.Module, second: nn.Module) -> None:
    """Reject a model factory whose results share trainable parameters."""
    trainable_ids = {id(weight) for weight in first.parameters() if weight.requires_grad}
    if trainable_ids & set(map(id, second.parameters())):
        raise UserError(
            "make_model returned the same weights twice, so each run would continue the previous "
            "one: build a new model in it, or return copy.deepcopy(model)"
        )


def validate_output_width(model_name: str, trace: Trace, dataset: Dataset) -> None:
    if trace.count_classes() != len(dataset.class_names):
        raise UserError(
            f"model {model_name} has {trace.get_output_width()} outputs, but must have one for "
            f"each of {dataset.name}'s {len(dataset.class_names)} classes"
        )


def resolve_hidden_layers(settings: Settings, trace: Trace) -> tuple[str, ...]:
    requested = settings.model.hidden_layers
    try:
        layers = find_hidden_layers(trace) if requested == "auto" else requested
        for layer in layers:
            trace.get_layer(layer)
    except UserError as error:
        raise UserError(f"model.hidden_layers: {error}") from error
    return tuple(layers)


def validate_variant(variant: ResolvedVariant, trace: Trace, dataset: Dataset) -> None:
    """Build the variant's network and evaluate its loss at every value of every axis."""
    center, validated = variant.space.center, []
    changes = [{name: value} for name, values in variant.axes.items() for value in values]
    for change in changes or [{}]:
        try:
            config = variant.get_config(Point(center | change))
            if (config.method, config.heads) not in validated:
                SupervisedNetwork(trace, config.heads, config.method).check_loss()
                validated.append((config.method, config.heads))
        except UserError as error:
            raise UserError(f"variant {variant.name}: {error}") from error
        weights = config.recipe.class_weights
        if isinstance(weights, tuple) and len(weights) != len(dataset.class_names):
            raise UserError(
                f"class_weights has {len(weights)} values, but must have one for each of "
                f"{format_list(dataset.class_names)}"
            )
        if config.recipe.augment and len(dataset.input_shape) != 3:
            raise UserError(
                "augment is true, but must be false: it crops and flips images from files"
            )


def validate_evaluation_memory(config: EvaluationConfig, trace: Trace, dataset: Dataset) -> None:
    """Reject sample counts at which one layer's activations would exhaust the memory."""
    views = make_layer_views(trace, config.layers, config.pools)
    widths = {view.layer: get_feature_count(trace, view) for view in views}
    widest = max(widths, key=widths.__getitem__)
    max_samples = MAX_LAYER_BYTES // (4 * widths[widest])
    probe_samples = min(config.probe_samples, len(dataset.train))
    probe_samples += min(config.probe_samples // 2, len(dataset.validation))
    if max(min(config.gdv_samples, len(dataset.test)), probe_samples) > max_samples:
        raise UserError(
            f"layer {widest} is so wide that {max_samples} samples fill "
            f"{MAX_LAYER_BYTES / 1e9:g} GB: set gdv_samples to {max_samples} and probe_samples to "
            f"{2 * max_samples // 3} or less, or lower dataset.image_size"
        )
