"""Contrastive Deep Supervision (Zhang et al., 2022), on two views of each sample.

    loss = CE(output on view 1, y) + λ · Σ_j SupCon(head_j)
    SupCon(z) = mean_i mean_{p ≠ i, y_p = y_i} −log softmax_{a ≠ i}(z_i · z_a / T)_p

z is a projection of unit length, and i, p and a range over both views.
"""

from collections.abc import Sequence

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import normalize

from hcl_bench.heads.classifiers import build_deep_head
from hcl_bench.methods.method import HeadOutput, Method, Output

MASKED_LOGIT = -1e9  # finite, because 0 · ∞ is NaN


class Contrastive(Method):
    """A supervised contrastive loss on a projection of each layer."""

    lam: NonNegativeFloat = 0.1
    temperature: PositiveFloat = 0.07
    projection_width: PositiveInt = 128
    search = {"lam": (0.03, 0.1, 0.3)}
    view_count = 2

    def classifier(self, shape: tuple[int, ...], num_classes: int, kind: str) -> nn.Module:
        projection = build_deep_head(shape, self.projection_width)
        projection.is_classifier = False  # type: ignore[assignment]
        return projection

    def loss(self, final: Output, hidden: Sequence[HeadOutput], progress: Tensor) -> Tensor:
        labels = final.probabilities.to(final.logits)  # (2B, classes)
        is_masked = torch.eye(len(labels), dtype=torch.bool, device=labels.device)  # (2B, 2B)
        if final.sample_weights is not None:  # an ignored sample is neither positive nor negative
            is_masked = is_masked | (final.sample_weights == 0)
        # With soft labels, a pair is weighted by the probability that its classes agree.
        positives = normalize((labels @ labels.T).masked_fill(is_masked, 0), p=1)

        def compute_contrastive_loss(head: HeadOutput) -> Tensor:
            z = normalize(head.logits)  # (2B, projection_width)
            similarities = (z @ z.T / self.temperature).masked_fill(is_masked, MASKED_LOGIT)
            return final.mean(-(positives * similarities.log_softmax(dim=1)).sum(dim=1))

        return final.views[0].cross_entropy + self.lam * sum(map(compute_contrastive_loss, hidden))
