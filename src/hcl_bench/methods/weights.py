"""λ, the weight of the head losses: a scalar, or one value per head."""

from collections.abc import Sequence
from statistics import fmean

from pydantic import NonNegativeFloat
from torch import Tensor

from hcl_bench.errors import UserError
from hcl_bench.settings.schema import LamProfile

HeadWeights = NonNegativeFloat | tuple[NonNegativeFloat, ...]
PROFILE_RATIOS = {"rising": 10.0, "falling": 0.1}  # of the last head's λ to the first head's


def apply_profile(lam: HeadWeights, profile: LamProfile, head_count: int) -> HeadWeights:
    """Return each head's λ under `profile`: a geometric sequence whose mean is `lam`."""
    if profile == "constant" or head_count < 2:
        return lam
    if isinstance(lam, tuple):
        raise UserError(f"lam_profile is {profile}, but must be constant when lam is a list")
    factors = [PROFILE_RATIOS[profile] ** (index / (head_count - 1)) for index in range(head_count)]
    return tuple(lam * (factor / fmean(factors)) for factor in factors)


def sum_weighted_losses(lam: HeadWeights, losses: Sequence[Tensor]) -> Tensor | int:
    """Return Σ_j λ_j · loss_j, omitting λ_j = 0 so that λ = 0 equals the baseline bit for bit."""
    weights = lam if isinstance(lam, tuple) else [lam] * len(losses)
    if len(weights) != len(losses):
        raise UserError(
            f"lam is a list of {len(weights)}, but must be a number, or list one for each of the "
            f"{len(losses)} heads"
        )
    # A stacked step passes λ as a tensor, with a value for each run.
    terms = zip(weights, losses, strict=True)
    return sum(weight * loss for weight, loss in terms if isinstance(weight, Tensor) or weight)
