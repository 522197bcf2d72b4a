"""The schema of record.json."""

from dataclasses import dataclass, field
from typing import Literal

from hcl_bench.evaluation.measurement import Measurement
from hcl_bench.heads.head import OUTPUT
from hcl_bench.storage.run import Run
from hcl_bench.training.history import Epoch, ValidationScore, count_epochs_without_improvement


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """The command, code version, hardware and durations of a run."""

    command: str
    commit: str | None
    versions: dict[str, str]
    device: str
    threads: int
    finished: str
    seconds: dict[str, float]  # by activity
    is_interleaved: bool = False  # if so, `seconds` includes other runs' work on the same GPU


@dataclass(frozen=True, kw_only=True)
class Record:
    """A run's outcome, independent of the studies that use it."""

    run: Run
    status: Literal["done", "diverged", "failed"]
    provenance: Provenance
    history: list[Epoch] = field(default_factory=list)
    closing_history: list[Epoch] = field(default_factory=list)
    best_epoch: int | None = None  # an index into history
    monitored_output: str = OUTPUT
    measurements: dict[str, Measurement] = field(default_factory=dict)  # by EvaluationConfig.key
    error: str | None = None

    @property
    def is_done(self) -> bool:
        return self.status == "done"

    @property
    def has_reached_max_epochs(self) -> bool:
        """True if early stopping was enabled and the run reached `recipe.epochs` first."""
        patience = self.run.recipe.patience
        if not (self.is_done and patience):
            return False
        return count_epochs_without_improvement(self.history, self.monitored_output) < patience

    @property
    def val_acc(self) -> float | None:
        return None if self.best_epoch is None else self.history[self.best_epoch].val_acc[OUTPUT]

    @property
    def validation_score(self) -> ValidationScore | None:
        """The score of the best epoch, or None if the run diverged or failed."""
        if self.best_epoch is None:
            return None
        return self.history[self.best_epoch].get_validation_score(self.monitored_output)
