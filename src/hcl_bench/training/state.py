"""The resumable state of a run. Field names are stored in resume.pt."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from hcl_bench.training.history import Epoch

# A built-in optimizer's buffers for each parameter, or the one state dict of a user's optimizer.
OptimizerState = list[dict[str, Any]]


@dataclass
class Phase:
    """The state of one training phase. Generators are reseeded each epoch, so none is stored."""

    history: list[Epoch] = field(default_factory=list)
    best_epoch: int = 0  # an index of history
    diverged: bool = False
    best_weights: dict[str, Tensor] = field(default_factory=dict)
    weights: dict[str, Tensor] = field(default_factory=dict)
    optimizer: OptimizerState = field(default_factory=list)
    average_weights: dict[str, Tensor] = field(default_factory=dict)  # with ema_decay
    method_attributes: dict[str, Any] = field(default_factory=dict)  # its plain private attributes


@dataclass
class TrainingState:
    """The main phase, and the closing phase in which the heads train on a frozen backbone."""

    main: Phase = field(default_factory=Phase)
    closing: Phase = field(default_factory=Phase)

    @property
    def history(self) -> list[Epoch]:
        return self.main.history + self.closing.history

    @property
    def has_diverged(self) -> bool:
        return self.main.diverged or self.closing.diverged
