"""Deeply-Supervised Nets (Lee, Xie, Gallagher, Zhang and Tu, arXiv 1409.5185).

    loss = L(output) + [progress < ¼] · Σ_j λ_j · L(head_j)
    L(z) = Σ_k max(0, 1 − t_k · z_k)²,  t_k = +1 for the true class and −1 for the others

Above ten classes L is the cross-entropy, as in the authors' experiments.
"""

from collections.abc import Sequence

from pydantic import PositiveFloat
from torch import Tensor, nn

from hcl_bench.heads.classifiers import LinearClassifier
from hcl_bench.methods.method import HeadOutput, Method, Output
from hcl_bench.methods.weights import HeadWeights, sum_weighted_losses

MAX_HINGE_CLASSES = 10


class DeeplySupervised(Method):
    """Linear SVM heads with a reduced learning rate, active while progress < `heads_until`."""

    lam: HeadWeights = 1.0
    head_lr_scale: PositiveFloat = 0.001
    heads_until: PositiveFloat = 0.25
    search = {"lam": (0.1, 0.3, 1.0)}

    def classifier(self, shape: tuple[int, ...], num_classes: int, kind: str) -> nn.Module:
        head = LinearClassifier(shape, num_classes, "pooled" if kind == "pooled" else "plain")
        head.lr_scale = self.head_lr_scale
        return head

    def loss(self, final: Output, hidden: Sequence[HeadOutput], progress: Tensor) -> Tensor:
        heads_loss = sum_weighted_losses(self.lam, [_compute_margin_loss(head) for head in hidden])
        return _compute_margin_loss(final) + (progress < self.heads_until) * heads_loss


def _compute_margin_loss(output: Output) -> Tensor:
    logits = output.logits  # (B, classes)
    if logits.shape[1] > MAX_HINGE_CLASSES:
        return output.cross_entropy
    signs = 2 * output.probabilities - 1
    return output.mean((1 - signs * logits).relu().square().sum(dim=1))
