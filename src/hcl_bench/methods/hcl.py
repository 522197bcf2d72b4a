"""Hidden Classification Layers (Apicella, Isgrò and Prevete, arXiv 2306.06146).

    loss = CE(output, y) + Σ_j λ_j · CE(head_j, y)

Head j is a linear classifier on hidden layer j. Predictions come from the output alone.
"""

from collections.abc import Sequence

from torch import Tensor

from hcl_bench.methods.method import HeadOutput, Method, Output
from hcl_bench.methods.weights import HeadWeights, apply_profile, sum_weighted_losses
from hcl_bench.settings.schema import LamProfile


class HCL(Method):
    """Cross-entropy on linear heads, which rewards linear separability in hidden layers."""

    lam: HeadWeights = 1.0
    lam_profile: LamProfile = "constant"
    search = {"lam": (0.1, 0.3, 1.0)}

    def loss(self, final: Output, hidden: Sequence[HeadOutput], progress: Tensor) -> Tensor:
        return final.cross_entropy + self.sum_head_losses(hidden)

    def sum_head_losses(self, hidden: Sequence[HeadOutput]) -> Tensor | int:
        """Return Σ_j λ_j · CE(head_j, y), with λ_j from `lam` and `lam_profile`."""
        weights = apply_profile(self.lam, self.lam_profile, len(hidden))
        return sum_weighted_losses(weights, [head.cross_entropy for head in hidden])
