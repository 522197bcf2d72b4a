"""The unit of work that a study hands to an executor."""

from dataclasses import dataclass

from hcl_bench.heads.head import Head
from hcl_bench.methods.method import Method
from hcl_bench.settings.schema import Recipe
from hcl_bench.storage.run import Run
from hcl_bench.storage.study_record import Trial


@dataclass(frozen=True)
class TrialConfig:
    """A variant at one point of its search space."""

    method: Method
    heads: tuple[Head, ...]
    recipe: Recipe


@dataclass(frozen=True)
class Task:
    """A run that a study needs, and the role that it has there."""

    variant: str
    trial: Trial
    config: TrialConfig
    run: Run
    is_reportable: bool = False  # whether this trial is the reported run if it wins its search
    is_stackable: bool = False  # whether it may train in a stack with other trials

    @property
    def is_final(self) -> bool:
        return self.trial.stage == "final"

    def __str__(self) -> str:
        parts = (self.trial.stage, self.variant, self.trial.point, f"seed={self.trial.seed}")
        return " ".join(filter(None, map(str, parts)))


Stack = tuple[Task, ...]  # one task, or several trials that train as one model
