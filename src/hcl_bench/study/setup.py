"""Turning settings into the validated inputs of a comparison."""

from dataclasses import replace

from hcl_bench.code_hashing import CodeHashes
from hcl_bench.data.dataset import load_dataset
from hcl_bench.data.samples import Source
from hcl_bench.evaluation.measurement import EvaluationConfig
from hcl_bench.execution.workload import CPU, Workload
from hcl_bench.heads.tracing import Trace
from hcl_bench.models.backbone import get_architecture_name, hash_model
from hcl_bench.settings.schema import InputSpec, Settings
from hcl_bench.storage.initial_weights import load_initial_weights
from hcl_bench.storage.weight_references import write_reference
from hcl_bench.study import validation
from hcl_bench.study.derived_variants import add_ablations, assign_compute
from hcl_bench.study.revisions import resolve_revisions
from hcl_bench.study.variants import resolve_variants
from hcl_bench.training.generators import RunGenerators
from hcl_bench.training.hardware import Hardware


class Setup:
    """A workload and the variants to compare on it. Raises `UserError` if they do not fit.

    `source` is data passed from Python, which replaces the data set that `settings` name.
    """

    def __init__(
        self, settings: Settings, hardware: Hardware, source: Source | None = None
    ) -> None:
        self.workload = workload = _load_workload(settings, hardware, source)
        with RunGenerators(CPU, 0).activate():
            self.trace, model_code = _inspect_model(workload)
            self.evaluation_config = _configure_evaluation(workload, self.trace)
            layers, levels = self.evaluation_config.layers, workload.dataset.levels
            variants = resolve_variants(settings, self.trace, layers, levels)
            for variant in variants.values():
                validation.validate_variant(variant, self.trace, workload.dataset)
        variants = add_ablations(variants, settings)
        self.model_hash, variants = resolve_revisions(workload, self.trace, model_code, variants)
        with RunGenerators(CPU, 0).activate():
            self.variants = assign_compute(variants, workload, self.trace, self.model_hash)
        if (run_directory := workload.initial_weights.run_directory) and not settings.dry_run:
            write_reference(run_directory, settings.output_dir)


def _load_workload(settings: Settings, hardware: Hardware, source: Source | None) -> Workload:
    initial_weights = load_initial_weights(settings)
    dataset = load_dataset(settings, initial_weights.spec, source)
    if len(initial_weights.trained_on):
        dataset = dataset.exclude_pretraining_samples(initial_weights.trained_on)
    validation.validate_input_kind(dataset)
    model = replace(settings.model, arguments=initial_weights.arguments | settings.model.arguments)
    return Workload(replace(settings, model=model), hardware, dataset, initial_weights)


def _inspect_model(workload: Workload) -> tuple[Trace, CodeHashes | None]:
    """Trace and hash one backbone, and adapt the model name and initial weights to it."""
    backbone, model = workload.build_backbone(), workload.settings.model
    model = replace(model, name=model.name or get_architecture_name(backbone))
    workload.settings = replace(workload.settings, model=model)
    if callable(model._target_):
        validation.validate_independent_weights(backbone, workload.build_backbone())
    model_code = hash_model(model, backbone)
    trace = workload.trace_backbone(backbone)
    validation.validate_output_width(model.name, trace, workload.dataset)
    if workload.initial_weights.weights:
        class_names = workload.dataset.class_names
        workload.initial_weights = workload.initial_weights.adapt_to(backbone, class_names)
    return trace, model_code


def _configure_evaluation(workload: Workload, trace: Trace) -> EvaluationConfig:
    settings, dataset = workload.settings, workload.dataset
    config = EvaluationConfig(
        data=dataset.fingerprint,
        layers=validation.resolve_hidden_layers(settings, trace),
        gdv_samples=max(settings.gdv_samples, 2 * len(dataset.class_names)),
        probe_samples=settings.probe_samples,
        seed=settings.dataset.split_seed,
        pools=dataset.is_given or dataset.spec != InputSpec(),
    )
    validation.validate_evaluation_memory(config, trace, dataset)
    return config
