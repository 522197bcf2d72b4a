"""Run identity: every input that affects training, and no other.

The defaults in this module must never change. An id omits fields at their defaults, so a new field
keeps stored ids valid if its default reproduces the previous behavior.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any

from pydantic import Field

from hcl_bench.files import compute_digest
from hcl_bench.heads.head import FINE, Head
from hcl_bench.settings.points import Point
from hcl_bench.settings.schema import InputSpec, Recipe, Word2VecSettings
from hcl_bench.storage.serialization import serialize
from hcl_bench.training.acceleration.switches import FastPathSwitches

# Increment when a change that behavior probes do not cover alters results, such as one to the
# optimizer, schedule, augmentation or preprocessing.
RESULTS_VERSION = 1
ID_LENGTH = 20  # must differ from migrations.FORMAT1_ID_LENGTH


@dataclass(frozen=True, kw_only=True)
class TrainingData:
    """The fingerprint of a run's training samples, and their input encoding."""

    fingerprint: str
    input_shape: tuple[int, ...]
    word2vec: Word2VecSettings | None = None
    strip: tuple[str, ...] = ()
    spec: InputSpec = InputSpec()  # noqa: RUF009
    validation_seed: int | None = None  # if set, the seed that redraws the validation split


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """The backbone's import path and constructor arguments."""

    target: str
    arguments: dict[str, Any] = field(default_factory=dict)
    source: str | None = None  # the revision; None for the first behavior of built-in code


@dataclass(frozen=True, kw_only=True)
class MethodSpec:
    """The method's import path and hyperparameters."""

    target: str
    hyperparameters: Point = field(default_factory=Point)
    source: str | None = None  # as in ModelSpec


@dataclass(frozen=True, kw_only=True)
class NumericsConfig(FastPathSwitches):
    """The device type, and the active options that affect floating-point rounding."""

    device: str
    precision: str
    deterministic: bool = False


@dataclass(frozen=True, kw_only=True)
class Run:
    """One training of one network. Studies that request equal runs share the result."""

    data: TrainingData
    model: ModelSpec
    initial_weights: str | None = None  # InitialWeights.digest
    method: MethodSpec
    heads: tuple[Head, ...] = ()
    recipe: Recipe
    seed: int
    numerics: Annotated[NumericsConfig, Field(alias="arithmetic")]
    results_version: int = 1
    format1_id: str | None = None  # a migrated run keeps its directory name as its id

    @cached_property
    def id(self) -> str:
        return self.format1_id or compute_digest(serialize(self), ID_LENGTH)

    @property
    def branch(self) -> Head | None:
        """The last coarse head, whose accuracy is the coarse accuracy."""
        return next((head for head in reversed(self.heads) if head.target != FINE), None)
