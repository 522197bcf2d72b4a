"""HCL with a decaying head weight, so that training ends on the output loss alone.

loss = CE(output, y) + (1 − progress) · Σ_j λ_j · CE(head_j, y)
"""

from collections.abc import Sequence

from torch import Tensor

from hcl_bench.methods.hcl import HCL
from hcl_bench.methods.method import HeadOutput, Output


class DecayingHCL(HCL):
    """HCL with λ decaying linearly from `lam` to 0."""

    def loss(self, final: Output, hidden: Sequence[HeadOutput], progress: Tensor) -> Tensor:
        return final.cross_entropy + (1 - progress) * self.sum_head_losses(hidden)
