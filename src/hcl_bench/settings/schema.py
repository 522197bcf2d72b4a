"""The type, constraints and help text of every setting. The defaults are in conf/."""

from collections.abc import Callable
from dataclasses import MISSING, dataclass, field
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, StrictBool, StrictInt

from hcl_bench.settings.constraints import (
    AbsolutePath,
    HalfOpenUnitInterval,
    LossWeights,
    Name,
    NonEmptyUniqueTuple,
    NonNegativeFloat,
    NonNegativeInt,
    OpenUnitInterval,
    PositiveFloat,
    PositiveInt,
    UniqueTuple,
    UnitInterval,
    describe_as,
    get_adapter,
)
from hcl_bench.settings.functions import FunctionName
from hcl_bench.settings.points import Grid, Point


def _wrap_single_level(hierarchy: Any) -> Any:
    """Convert the shorthand {group: [class, ...]} to a hierarchy with one level, "group"."""
    if isinstance(hierarchy, dict) and not all(isinstance(v, dict) for v in hierarchy.values()):
        return {"group": hierarchy}
    return hierarchy


DatasetName = Literal["digits", "mnist", "fmnist", "cifar10", "cifar100", "20newsgroups", "custom"]
HeadKind = Literal["auto", "plain", "slow", "scaled", "pooled"]
# A search starts at the middle value.
LamProfile = Literal["falling", "constant", "rising"]
ProtocolName = Literal["tuned", "paper"]
FastPath = Literal["channels_last", "cuda_graph", "bfloat16", "winograd"]
Layers = Literal["auto"] | NonEmptyUniqueTuple[Name]
SampleCount = Annotated[StrictInt, Field(ge=4)]
ChannelCount = Annotated[  # Literal alone accepts true and 1.0, which equal 1
    Literal[1, 3], BeforeValidator(lambda value: get_adapter(StrictInt).validate_python(value))
]
ClassWeights = Literal["balanced"] | Annotated[tuple[NonNegativeFloat, ...], Field(min_length=1)]
Url = Annotated[str, Field(pattern="^https?://.+$"), describe_as("an http(s) URL")]
Device = Annotated[
    str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$"), describe_as("auto, cpu, cuda or cuda:N")
]
_TARGET_DESCRIPTION = describe_as("an import path or, from Python, a class or function")
_ClassNames = Annotated[list[Name], Field(min_length=1)]
Hierarchy = Annotated[
    dict[Name, Annotated[dict[Name, _ClassNames], Field(min_length=1)]],
    BeforeValidator(_wrap_single_level),
    describe_as("{group: [class, ...]}, or {level: {group: [class, ...]}}"),
]


def define_setting(help: str, default: Any = MISSING) -> Any:
    """Return a dataclass field that users can set, and that `--help` lists with `help`.

    Pass `default` only in `Recipe`, or for a key that some files of a config group omit.
    """
    return field(default=default, metadata={"help": help})


@dataclass(frozen=True, kw_only=True)
class Word2VecSettings:
    """Hyperparameters of the word vectors that embed texts."""

    dimensions: PositiveInt = define_setting("size of a word vector")
    skip_gram: StrictBool = define_setting(
        "skip-gram; false is CBOW, which is faster and less accurate"
    )
    window: PositiveInt = define_setting("context words on each side")
    min_count: PositiveInt = define_setting("minimum frequency of a word in the vocabulary")
    passes: PositiveInt = define_setting("training passes over the corpus")
    fit_on: Literal["train", "all"] = define_setting(
        "train, or all to include the test text, as Tushar did"
    )


@dataclass(frozen=True)
class InputSpec:
    """The input format that a pretrained model expects. Empty for any other model."""

    image_size: int | None = None
    mean: tuple[float, ...] = ()  # of pixel values from 0 to 1
    std: tuple[float, ...] = ()
    tokenizer: str | None = None
    max_tokens: int | None = None
    interpolation: str = "bilinear"  # of resizing: a mode of torch's `interpolate`


@dataclass(frozen=True, kw_only=True)
class DatasetSettings:
    """The dataset to read, and how to split and preprocess it."""

    name: DatasetName = define_setting("dataset reader")
    val_fraction: OpenUnitInterval = define_setting(
        "fraction of the training data used for validation"
    )
    split_seed: NonNegativeInt = define_setting("seed of every split and subset")
    image_size: Annotated[StrictInt, Field(ge=4, le=2048)] | None = define_setting(
        "side length to resize to; 32 for image directories if null"
    )
    channels: ChannelCount | None = define_setting("convert images to grayscale (1) or RGB (3)")
    hierarchy: Hierarchy | None = define_setting("coarse labels, or a YAML file of them")
    mirror: Url | None = define_setting("base URL to download from")
    max_tokens: Annotated[StrictInt, Field(ge=2)] = define_setting(
        "truncation length, for a model with a tokenizer"
    )
    word2vec: Word2VecSettings
    split: Literal["by_date", "paper"] = define_setting(
        "20newsgroups: by_date, or paper, which trains on 3,000 more posts", "by_date"
    )
    strip: UniqueTuple[Literal["headers", "footers", "quotes"]] = define_setting(
        "20newsgroups: parts of a post to remove", ()
    )
    path: AbsolutePath | None = define_setting(
        "custom: class directories, an .npz file or a table", None
    )
    label_column: Name | None = define_setting("custom: the table's label column", None)
    columns: NonEmptyUniqueTuple[Name] | None = define_setting(
        "custom: the table's feature columns; all if null", None
    )
    group_column: Name | None = define_setting(
        "custom: the table's column of subject ids, which stay in one split each, or none", None
    )
    split_column: Name | None = define_setting(
        "custom: the table's column that assigns rows to train, validation and test, or none", None
    )
    image_directory: AbsolutePath | None = define_setting(
        "custom: the directory of the images that a table names", None
    )
    test_fraction: OpenUnitInterval = define_setting(
        "custom: test fraction, if the data has no test split", 0.2
    )
    max_gb: PositiveFloat = define_setting("custom: maximum size of the decoded data, in GB", 4.0)


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    """The backbone to build."""

    name: Name = define_setting("model name in reports")
    _target_: Annotated[Name | Callable[..., Any], _TARGET_DESCRIPTION] = define_setting(
        "model class or factory; other keys are its arguments"
    )
    hidden_layers: Layers = define_setting("layers to evaluate", "auto")
    fast_paths: UniqueTuple[FastPath] = define_setting(
        "optimizations that are safe and faster for this model", ()
    )
    arguments: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """Training hyperparameters. Never change these defaults: run ids omit default values."""

    lr: PositiveFloat = define_setting("learning rate; setting it switches to grid search", 0.01)
    epochs: PositiveInt = define_setting("maximum epochs of a run", 1)
    closing_epochs: NonNegativeInt = define_setting("final epochs that train only the branches", 0)
    patience: PositiveInt | None = define_setting(
        "early stopping: epochs without improvement", None
    )
    epoch_tolerance: NonNegativeFloat = define_setting(
        "select a later epoch within this many standard errors of the best", 0.0
    )
    schedule: Literal["cosine", "step", "constant"] | FunctionName = define_setting(
        "cosine, constant, step (lr / 10 at 50% and again at 75% of epochs), or a function from "
        "progress to a factor on lr",
        "cosine",
    )
    warm_up: UnitInterval = define_setting("warm-up fraction of a cosine schedule", 0.05)
    warm_up_steps: NonNegativeInt = define_setting(
        "minimum warm-up steps, capped at half of the run", 0
    )
    decay_after_warm_up: StrictBool = define_setting(
        "start the cosine decay when the warm-up reaches lr; false starts it at step 0", False
    )
    batch_size: Annotated[StrictInt, Field(ge=2)] = define_setting("samples per step", 128)
    accumulation_steps: PositiveInt = define_setting(
        "batches whose gradients are averaged in one optimizer step", 1
    )
    optimizer: Literal["sgd", "adamw"] | FunctionName = define_setting(
        "sgd or adamw, each with its own search ranges, or a function that creates one", "sgd"
    )
    momentum: HalfOpenUnitInterval = define_setting("SGD's momentum, or AdamW's first beta", 0.9)
    weight_decay: NonNegativeFloat = define_setting(
        "weight decay; setting it excludes it from the search", 0.0
    )
    decay_biases_and_norms: StrictBool = define_setting(
        "apply weight decay to biases and normalization weights too", True
    )
    ema_decay: HalfOpenUnitInterval | None = define_setting(
        "validate and report an exponential moving average of the weights, with this decay", None
    )
    clip_norm: PositiveFloat | None = define_setting(
        "maximum gradient norm of the backbone and of each head; null disables clipping", None
    )
    label_smoothing: HalfOpenUnitInterval = define_setting(
        "label smoothing of every cross-entropy", 0.0
    )
    class_weights: ClassWeights | None = define_setting(
        "loss weights: balanced, or one number per class", None
    )
    batch_transform: FunctionName | None = define_setting(
        "function from a training batch's (inputs, labels) to new ones", None
    )
    mixup_alpha: NonNegativeFloat = define_setting(
        "α of mixup's Beta distribution; 0 disables mixup", 0.0
    )
    augment: StrictBool = define_setting("pad by 4 pixels, then crop and flip at random", False)
    metric: Literal["accuracy", "balanced_accuracy", "macro_f1"] = define_setting(
        "for selection and reports: accuracy, balanced_accuracy or macro_f1", "accuracy"
    )


@dataclass(frozen=True, kw_only=True)
class Variant:
    """One entry of a comparison: a method, its heads, and its overrides of study settings."""

    _target_: Annotated[Name | type, _TARGET_DESCRIPTION] = define_setting(
        "Method class; other keys are its hyperparameters or recipe overrides"
    )
    layers: Layers | Literal["last", "thirds"] = define_setting("layers that get heads", "auto")
    targets: UniqueTuple[Name] = define_setting(
        "fine, a level's name, or coarse for all levels", ()
    )
    kind: HeadKind = define_setting("head kind of this variant")
    control: StrictBool = define_setting(
        "whether it tests an alternative explanation of a gain", False
    )
    match_compute: StrictBool = define_setting(
        "train for as many FLOPs as the costliest variant that is no control", False
    )
    ablate_layers: StrictBool = define_setting(
        "also train it with each head alone, and with all heads but one", False
    )
    grid: Grid = field(default_factory=dict)
    values: Point = field(default_factory=Point)


@dataclass(frozen=True, kw_only=True)
class HeadSettings:
    """The heads of every variant that does not override them."""

    layers: Layers = define_setting("layers with HCL heads; auto is all hidden layers but the last")
    kind: HeadKind = define_setting("head architecture: auto, plain, slow, scaled or pooled")


@dataclass(frozen=True, kw_only=True)
class BranchSettings:
    """The heads of the hierarchical variants."""

    layers: Layers = define_setting("layers with coarse branches")
    alpha: UnitInterval = define_setting("weight of the final loss's gradient in shared layers")
    l2: NonNegativeFloat = define_setting(
        "L2 penalty, in a branch's loss, on the layer that it reads"
    )


@dataclass(frozen=True, kw_only=True)
class Settings:
    """All settings of one study. In a config, the fields of `recipe` are top-level keys."""

    dataset: DatasetSettings
    model: ModelSettings
    protocol: ProtocolName = define_setting(
        "tuned: each variant is tuned; paper: the papers' setups"
    )
    budget: Name = define_setting(
        "smoke, quick, standard or paper: default epochs, seeds and sizes"
    )

    variants: NonEmptyUniqueTuple[Name] = define_setting("variants to compare")
    reference: Name | None = define_setting("variant that the others are compared to")
    margin: PositiveFloat | None = define_setting("equivalence margin, in percentage points")
    variant: dict[str, Variant]
    heads: HeadSettings
    branches: BranchSettings

    recipe: Recipe
    weights: Name | None = define_setting(
        "fine-tune from a run directory, a state dict or torchvision's DEFAULT"
    )

    lam: LossWeights | None = define_setting(
        "λ, the weight of the head losses: one value, or one per head"
    )
    lam_profile: LamProfile | None = define_setting(
        "HCL's λ from the first head to the last: constant, or rising or falling tenfold with mean "
        "lam"
    )
    grid: Grid = define_setting("values to search, for any setting of the recipe or of a method")
    default_grid: Grid  # the budget's grid, for settings that the user gave no values for
    log_scale_axes: tuple[str, ...]  # the recipe settings that are tuned; empty in a grid search
    search_scope: Literal["per_seed", "shared"] = define_setting(
        "per_seed: each seed has its own validation split and search; shared: one search for all"
    )
    max_trials: PositiveInt = define_setting("maximum trials of one log-scale search")
    seeds: NonEmptyUniqueTuple[NonNegativeInt] = define_setting("seeds of the reported runs")
    search_seed: NonNegativeInt = define_setting(
        "seed of the search runs under search_scope=shared"
    )
    search_epochs: PositiveInt | None = define_setting(
        "epochs of a search run, if fewer than epochs"
    )
    search_only: StrictBool = define_setting(
        "stop after the search, without evaluating on test data"
    )

    train_size: SampleCount | None = define_setting("size of a stratified training subset")
    train_size_includes_validation: StrictBool = define_setting(
        "take the validation split out of that subset; null is true if the budget sets train_size"
    )
    test_size: SampleCount | None = define_setting("size of a stratified test subset")
    gdv_samples: SampleCount = define_setting("test samples for GDV; at least two per class")
    probe_samples: NonNegativeInt = define_setting(
        "training samples for linear probes; 0 skips them"
    )

    device: Device = define_setting("auto, cpu, cuda or cuda:N")
    precision: Literal["auto", "float32", "bfloat16"] = define_setting(
        "training precision: auto, float32 or bfloat16"
    )
    deterministic: StrictBool = define_setting("make CUDA runs reproducible, at some cost in speed")
    compile: StrictBool = define_setting("torch.compile a built-in model's layers on CUDA")
    workers: Literal["auto"] | PositiveInt = define_setting("number of concurrent runs, or auto")
    threads: PositiveInt | None = define_setting(
        "CPU threads per run; if set, workers=auto means 1 on a CPU"
    )
    stack_trials: StrictBool = define_setting(
        "train the trials of LeNet-5 or a small dense network as one model, on a CPU"
    )
    loader_workers: NonNegativeInt = define_setting("DataLoader processes per run, for a Dataset")
    max_minutes: PositiveFloat | None = define_setting(
        "time limit, after which finished runs are reported"
    )
    job: NonNegativeInt = define_setting(
        "job index; sweep job=range(N) to distribute a study over N jobs"
    )

    data_dir: AbsolutePath | None = define_setting(
        "dataset directory; the user's cache directory if null"
    )
    study_name: Name | None = define_setting("label of the study in the list and report commands")
    output_dir: AbsolutePath = define_setting("directory for runs and reports")
    checkpoint_seconds: NonNegativeFloat = define_setting(
        "minimum interval between checkpoints; 0 saves every epoch"
    )
    tensorboard: StrictBool = define_setting("write training curves to output_dir/tensorboard")
    whole_table1: StrictBool = define_setting("include the rows of Table 1 that have no result")
    dry_run: StrictBool = define_setting("print the plan and its cost, without training")
