"""Per-epoch metrics, and the selection of the epoch whose weights are reported."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple


class ValidationScore(NamedTuple):
    """The criterion of model selection. Higher is better, and a lower loss breaks ties."""

    percent: float
    negative_loss: float


@dataclass(frozen=True)
class Epoch:
    """One epoch's metrics, by output name. Losses are cross-entropies."""

    train_loss: dict[str, float]
    val_loss: dict[str, float]
    val_acc: dict[str, float]
    val_metric: dict[str, float] = field(default_factory=dict)  # empty if the metric is accuracy

    def get_validation_score(self, output: str) -> ValidationScore:
        percent, loss = (self.val_metric or self.val_acc)[output], self.val_loss[output]
        return ValidationScore(percent, -math.inf if math.isnan(loss) else -loss)


def find_best_epoch(history: Sequence[Epoch], output: str) -> int:
    return max(range(len(history)), key=lambda epoch: history[epoch].get_validation_score(output))


def count_epochs_without_improvement(history: Sequence[Epoch], output: str) -> int:
    return len(history) - 1 - find_best_epoch(history, output) if history else 0


def should_select_last_epoch(
    history: Sequence[Epoch], output: str, tolerance: float, sample_count: int
) -> bool:
    """Return True if the last epoch is the best, or within `tolerance` standard errors of it.

    On a small validation set the best epoch is often an early one that got one more sample right.
    """
    best_epoch = find_best_epoch(history, output)
    best, last = (
        history[epoch].get_validation_score(output).percent / 100 for epoch in (best_epoch, -1)
    )
    proportion = (best * sample_count + 2) / (
        sample_count + 4
    )  # Agresti-Coull: nonzero error at 100%
    standard_error = math.sqrt(proportion * (1 - proportion) / (sample_count + 4))
    return best_epoch == len(history) - 1 or best - last < tolerance * standard_error
