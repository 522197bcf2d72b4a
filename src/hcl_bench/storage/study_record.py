"""The schema of studies/*.json: conditions, and each variant's axes, trials and selection."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import Field

from hcl_bench.data.sample_counts import SampleCounts
from hcl_bench.evaluation.measurement import EvaluationConfig
from hcl_bench.heads.head import Head
from hcl_bench.settings.points import Point, Value
from hcl_bench.settings.schema import Word2VecSettings

PaperRow = tuple[str, str, bool]  # data set, model, augmented
Ablation = tuple[Literal["only", "without"], str]  # a variant's heads, relative to this layer


@dataclass(frozen=True, kw_only=True)
class DatasetMetadata:
    """The description of a study's dataset in reports."""

    name: str
    builtin: bool
    fingerprint: str
    input_shape: tuple[int, ...]
    split_seed: int
    train_size: int
    validation_size: int
    test_size: int
    word2vec: Word2VecSettings | None = None
    strip: tuple[str, ...] = ()
    split: str | None = None


@dataclass(frozen=True, kw_only=True)
class ModelMetadata:
    """The description of a study's model in reports."""

    name: str
    target: str
    arguments: dict[str, Any]
    hidden_layers: tuple[str, ...]
    fast_paths: tuple[str, ...]
    source: str | None


@dataclass(frozen=True, kw_only=True)
class Conditions:
    """The settings common to a study's variants. Only equal conditions are compared."""

    dataset: DatasetMetadata
    model: ModelMetadata
    weights: str | None
    protocol: str = "fixed"  # format 1 had one recipe per model and no protocols
    search_scope: Literal["per_seed", "shared"] = "shared"  # "shared" also if nothing is searched
    budget: str
    recipe: Point  # without the settings that were searched
    search_epochs: int
    gdv_samples: int
    probe_samples: int
    pools_layers: bool = False
    device: str
    precision: str
    deterministic: bool
    compile: bool
    results_version: int

    @property
    def metric(self) -> str:
        return str(self.recipe.get("metric", "accuracy"))

    @property
    def paper_row(self) -> PaperRow | None:
        """The key of this study in the papers' tables, or None unless all parts are built in."""
        if self.model.target.startswith("hcl_bench.") and self.dataset.builtin and not self.weights:
            return self.dataset.name, self.model.name, bool(self.recipe.get("augment"))
        return None

    @property
    def evaluation_config(self) -> EvaluationConfig:
        data, sizes = self.dataset, (self.gdv_samples, self.probe_samples)
        return EvaluationConfig(
            data.fingerprint, self.model.hidden_layers, *sizes, data.split_seed, self.pools_layers
        )


@dataclass(frozen=True)
class Trial:
    """A run's stage, hyperparameters and seed within a study."""

    stage: Literal["search", "final"]
    point: Point
    seed: int
    run_id: str


@dataclass(frozen=True, kw_only=True)
class VariantRecord:
    """One variant's search space, trials and selected hyperparameters."""

    name: str
    definition: Point  # distinguishes variants with the same name
    axes: dict[str, tuple[Value, ...]]
    # The search may extend these axes beyond their listed values.
    log_scale_axes: Annotated[tuple[str, ...], Field(alias="ladders")] = ()
    is_control: bool = False
    ablation: Ablation | None = None
    sample_flops: int | None = None  # of training on one sample; none before format 3
    trials: list[Trial] = field(default_factory=list)  # including pending trials
    choice: Point | None = None  # of a shared search
    choices_by_seed: list[tuple[int, Point]] = field(default_factory=list)  # of per-seed searches
    is_capped: bool = False  # whether max_trials ended the search


@dataclass(frozen=True, kw_only=True)
class Study:
    """One comparison of variants, stored next to its runs as the input of reports."""

    id: str
    name: str | None = None  # the study_name setting
    conditions: Conditions
    variants: list[VariantRecord]
    seeds: tuple[int, ...] = ()  # of the reported runs; empty before format 3
    look: int = 1  # 1 plus the number of earlier verdicts on a subset of the seeds
    reference: str | None = None
    margin: float | None = None
    sample_counts: Annotated[SampleCounts | None, Field(alias="data_account")] = None
    class_names: list[str] = field(default_factory=list)
    test_labels: str = ""  # from pack_classes; empty for format 1
    test_groups: str = ""  # from pack_classes; empty if every test sample is its own group
    command: str
    started: str

    @property
    def predates_format3(self) -> bool:
        return all(variant.sample_flops is None for variant in self.variants)

    @cached_property
    def planned_seeds(self) -> frozenset[int]:
        """The seeds that every variant has when the study is complete."""
        trials = (trial for variant in self.variants for trial in variant.trials)
        return frozenset(self.seeds or (t.seed for t in trials if t.stage == "final"))


def describe_heads(heads: Sequence[Head]) -> Point:
    description = Point()
    for key in ("layer", "target", "kind"):
        values = [getattr(head, key) for head in heads]
        description[key] = "+".join(values if len(set(values)) > 1 else values[:1])
    return description
