"""The summary of a study that is printed before anything trains."""

from hcl_bench.console import format_count
from hcl_bench.data.dataset import Dataset
from hcl_bench.errors import format_list
from hcl_bench.execution.resource_allocation import ResourceAllocation
from hcl_bench.settings.points import SYMBOLS
from hcl_bench.study.comparison import Comparison
from hcl_bench.study.variants import ResolvedVariant


def describe_plan(comparison: Comparison) -> str:
    workload, resources = comparison.setup.workload, comparison.resources
    settings, dataset, hardware = workload.settings, workload.dataset, workload.hardware
    lines = [
        f"{dataset.name} ({len(dataset.train):,} training, {len(dataset.validation):,} validation "
        f"and {len(dataset.test):,} test samples), {settings.model.name}",
        *dataset.sample_counts.format_summary(),
        dataset.sample_counts.format_class_counts(dataset.class_names),
        f"inputs: {_describe_inputs(dataset)}",
        f"protocol {settings.protocol}, budget {settings.budget}: {settings.recipe.epochs} epochs "
        f"of {settings.recipe.optimizer}, seeds {format_list(settings.seeds)}",
        f"on {hardware.name} in {hardware.precision}: up to {_describe_workers(resources)}",
        *(_describe_variant(v, settings.max_trials) for v in comparison.setup.variants.values()),
        _describe_search_scope(comparison),
        str(comparison.cost),
    ]
    return "\n  ".join(lines)


def _describe_workers(resources: ResourceAllocation) -> str:
    if resources.uses_streams:
        return format_count(resources.workers, "CUDA stream")
    workers = format_count(resources.workers, "worker")
    return f"{workers} of {format_count(resources.threads, 'thread')}"


def _describe_variant(variant: ResolvedVariant, max_trials: int) -> str:
    head_names = [head.name for head in variant.get_config(variant.space.center).heads]
    heads = f"heads on {format_list(head_names)}" if head_names else "no heads"
    if not variant.log_scale_axes:
        return f"{variant.name}: {heads}; grid of {len(variant.space.grid)}"
    axes = format_list(SYMBOLS.get(name, name) for name in variant.axes)
    return f"{variant.name}: {heads}; tunes {axes} in at most {max_trials} trials"


def _describe_search_scope(comparison: Comparison) -> str:
    if comparison.planner.is_per_seed:
        if comparison.setup.workload.dataset.can_redraw_validation:
            return "each seed has its own validation split and its own search"
        return "each seed has its own search, on the same validation split"
    if any(variant.has_search for variant in comparison.setup.variants.values()):
        return "one search serves all seeds, so a verdict holds at its chosen settings only"
    return "nothing is tuned, so a verdict holds at these settings only"


def _describe_inputs(dataset: Dataset) -> str:
    if dataset.is_given:
        return "passed to the model unchanged"
    if dataset.spec.tokenizer:
        return f"up to {dataset.spec.max_tokens} tokens, by the model's tokenizer"
    scaling = "as in pretraining" if dataset.spec.mean else "by the training split"
    return f"{' × '.join(map(str, dataset.input_shape))}, standardized {scaling}"
