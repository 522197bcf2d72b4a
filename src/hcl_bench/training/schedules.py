"""Learning-rate schedules."""

import math

import torch
from torch import Tensor

from hcl_bench.errors import UserError
from hcl_bench.settings.functions import UserFunction
from hcl_bench.settings.schema import Recipe

MAX_WARM_UP_FRACTION = 0.5
STEP_MILESTONES = (0.5, 0.75)  # the progress at which He et al. divide the rate by 10


def compute_epoch_schedule(recipe: Recipe, epoch: int, batch_count: int) -> Tensor:
    """Return (batch_count, 2): the learning rate and the training progress at each batch.

    The batches that are accumulated in one optimizer step have equal rows.
    """
    step_count = math.ceil(batch_count / recipe.accumulation_steps)
    steps = torch.arange(batch_count, dtype=torch.float64) // recipe.accumulation_steps
    progress = (epoch + (steps + 0.5) / step_count) / recipe.epochs
    if isinstance(recipe.schedule, UserFunction):
        factors = [_compute_user_factor(recipe.schedule, value) for value in progress.tolist()]
        rates = recipe.lr * progress.new_tensor(factors)
    else:
        rates = _compute_builtin_rates(recipe, progress, step_count)
    return torch.stack([rates, progress], dim=1).float()


def count_epochs_before_last_drop(recipe: Recipe) -> int:
    """Return the index of the first whole epoch at a step schedule's last rate, or else 0."""
    return math.ceil(STEP_MILESTONES[-1] * recipe.epochs) if recipe.schedule == "step" else 0


def _compute_user_factor(schedule: UserFunction, progress: float) -> float:
    factor = schedule.function(progress)
    if not (hasattr(factor, "__float__") and 0 <= factor < math.inf):
        raise UserError(
            f"schedule={schedule} returned {factor!r} at progress={progress:.3g}, but must return "
            "a number of at least 0"
        )
    return float(factor)


def _compute_builtin_rates(recipe: Recipe, progress: Tensor, step_count: int) -> Tensor:
    is_cosine = recipe.schedule == "cosine"
    min_warm_up = min(recipe.warm_up_steps / (step_count * recipe.epochs), MAX_WARM_UP_FRACTION)
    warm_up = max(recipe.warm_up * is_cosine, min_warm_up)
    rates = recipe.lr * (progress / warm_up).clamp(max=1)
    if is_cosine:
        decay_start = warm_up if recipe.decay_after_warm_up else 0.0
        decay_progress = ((progress - decay_start) / (1 - decay_start)).clamp(min=0)
        rates = rates * (1 + torch.cos(math.pi * decay_progress)) / 2
    elif recipe.schedule == "step":
        for milestone in STEP_MILESTONES:
            rates = torch.where(progress < milestone, rates, rates / 10)
    return rates
