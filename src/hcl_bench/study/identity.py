"""Deriving a run's identity, and the conditions under which runs are comparable."""

from dataclasses import asdict

from hcl_bench.code_hashing import get_target_name
from hcl_bench.execution.task import TrialConfig
from hcl_bench.settings.points import Point
from hcl_bench.settings.schema import Recipe
from hcl_bench.storage.run import (
    RESULTS_VERSION,
    MethodSpec,
    ModelSpec,
    NumericsConfig,
    Run,
    TrainingData,
)
from hcl_bench.storage.study_record import Conditions, DatasetMetadata, ModelMetadata
from hcl_bench.study.setup import Setup
from hcl_bench.study.variants import ResolvedVariant

# Conditions list any other recipe setting only if it differs from its frozen default, so that
# adding a setting does not separate new studies from stored ones.
ORIGINAL_RECIPE_SETTINGS = frozenset(
    "lr epochs patience epoch_tolerance schedule warm_up warm_up_steps batch_size optimizer "
    "momentum weight_decay clip_norm label_smoothing class_weights augment metric".split()
)


def identify_run(
    setup: Setup,
    variant: ResolvedVariant,
    config: TrialConfig,
    seed: int,
    validation_seed: int | None = None,
) -> Run:
    workload = setup.workload
    dataset, model, hardware = workload.dataset, workload.settings.model, workload.hardware
    switches = {name: value for name, value in vars(hardware).items() if name != "device"}
    return Run(
        data=TrainingData(
            fingerprint=dataset.compute_training_fingerprint(
                {head.target for head in config.heads}
            ),
            input_shape=dataset.input_shape,
            word2vec=dataset.settings.word2vec if dataset.uses_word2vec else None,
            strip=tuple(sorted(dataset.settings.strip)) if dataset.is_text else (),
            spec=dataset.spec,
            validation_seed=validation_seed,
        ),
        model=ModelSpec(
            target=get_target_name(model._target_),
            arguments=model.arguments,
            source=setup.model_hash,
        ),
        initial_weights=workload.initial_weights.digest,
        method=MethodSpec(
            target=get_target_name(variant.method),
            hyperparameters=Point(config.method.model_dump(exclude_defaults=True)),
            source=variant.code_hash,
        ),
        heads=config.heads,
        recipe=config.recipe,
        seed=seed,
        numerics=NumericsConfig(
            **switches,
            device=hardware.device.type,
            deterministic=workload.settings.deterministic,
        ),
        results_version=RESULTS_VERSION,
    )


def get_conditions(setup: Setup) -> Conditions:
    workload = setup.workload
    settings, dataset, model = workload.settings, workload.dataset, workload.settings.model
    searched_names = {*settings.grid, *settings.default_grid, *settings.log_scale_axes}
    shared_recipe = {
        name: value for name, value in asdict(settings.recipe).items() if name not in searched_names
    }
    shared_recipe.pop("closing_epochs", None)  # it belongs to a variant's definition
    for name in shared_recipe.keys() - ORIGINAL_RECIPE_SETTINGS:
        if shared_recipe[name] == getattr(Recipe, name):
            del shared_recipe[name]
    has_search = any(variant.has_search for variant in setup.variants.values())
    return Conditions(
        dataset=DatasetMetadata(
            name=dataset.name,
            builtin=dataset.settings.path is None,
            fingerprint=dataset.fingerprint,
            input_shape=dataset.input_shape,
            split_seed=dataset.settings.split_seed,
            train_size=len(dataset.train),
            validation_size=len(dataset.validation),
            test_size=len(dataset.test),
            word2vec=dataset.settings.word2vec if dataset.uses_word2vec else None,
            strip=tuple(sorted(dataset.settings.strip)) if dataset.is_text else (),
            split=dataset.settings.split if dataset.settings.name == "20newsgroups" else None,
        ),
        model=ModelMetadata(
            name=model.name,
            target=get_target_name(model._target_),
            arguments=model.arguments,
            hidden_layers=setup.evaluation_config.layers,
            fast_paths=tuple(sorted(model.fast_paths)),
            source=setup.model_hash,
        ),
        weights=workload.initial_weights.digest,
        protocol=settings.protocol,
        search_scope=settings.search_scope if has_search else "shared",
        budget=settings.budget,
        recipe=Point(shared_recipe),
        search_epochs=min(settings.search_epochs or settings.recipe.epochs, settings.recipe.epochs),
        gdv_samples=setup.evaluation_config.gdv_samples,
        pools_layers=setup.evaluation_config.pools,
        probe_samples=settings.probe_samples,
        device=workload.hardware.device.type,
        precision=workload.hardware.precision,
        deterministic=settings.deterministic,
        compile=workload.hardware.compile,
        results_version=RESULTS_VERSION,
    )
