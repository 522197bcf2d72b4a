"""Hierarchical targets (Tushar, arXiv 1505.00384): a branch learns coarse labels.

    C_F = CE(output, fine labels)
    C_H = CE(branch, coarse labels) + l2 · ‖weights of the layer that the branch reads‖²

    layers below the branch:  α · ∂C_F + (1 − α) · ∂C_H
    layers above it:          ∂C_F
    the branch:               ∂C_H

α is not a loss weight: it scales the two gradients at the branch point.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from pydantic import Field, NonNegativeFloat
from torch import Tensor

from hcl_bench.heads.head import Head
from hcl_bench.methods.method import HeadOutput, Method, Output
from hcl_bench.methods.weights import HeadWeights, sum_weighted_losses


class Hierarchical(Method):
    """The α rule at each branch. Branches on the same layer divide 1 − α equally."""

    alpha: float = Field(default=0.5, ge=0, le=1)
    l2: NonNegativeFloat = 0.0
    branch_weight: HeadWeights = 1.0  # the paper has 1
    has_closing_phase = True

    def heads(self, offered: Sequence[Head]) -> Sequence[Head]:
        branch_counts = Counter(head.layer for head in offered)
        return [
            replace(
                head,
                own_gradient_scale=(1 - self.alpha) / branch_counts[head.layer],
                later_gradient_scale=self.alpha,
            )
            for head in offered
        ]

    def loss(self, final: Output, hidden: Sequence[HeadOutput], progress: Tensor) -> Tensor:
        losses = [branch.cross_entropy + self._compute_l2_penalty(branch) for branch in hidden]
        # At α = 0 the paper leaves the layers above the branch untrained.
        final_loss = final.cross_entropy if self.alpha else final.cross_entropy.new_zeros(())
        return final_loss + sum_weighted_losses(self.branch_weight, losses)

    def _compute_l2_penalty(self, branch: HeadOutput) -> Tensor | float:
        # Its gradient reaches the weights directly, so it is scaled here like the branch's.
        strength = branch.head.own_gradient_scale * self.l2
        weights = [weight for weight in branch.layer.parameters() if weight.dim() > 1]
        return strength and strength * sum(weight.square().sum() for weight in weights)
