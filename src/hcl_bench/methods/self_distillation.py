"""Be Your Own Teacher (Zhang et al., arXiv 1905.08094), without its term on features.

loss = CE(output, y) + Σ_j λ_j · [0.7 · CE(head_j, y) + 0.3 · CE(head_j / T, teacher)]
teacher = softmax(output / T), which gets no gradient;  T = 3
"""

from collections.abc import Sequence

from pydantic import Field, PositiveFloat
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from hcl_bench.heads.classifiers import build_deep_head
from hcl_bench.methods.method import HeadOutput, Method, Output
from hcl_bench.methods.weights import HeadWeights, sum_weighted_losses


class SelfDistillation(Method):
    """Small convolutional heads trained on the labels and distilled from the final output."""

    lam: HeadWeights = 1.0
    teacher_share: float = Field(default=0.3, ge=0, le=1)
    temperature: PositiveFloat = 3.0
    search = {"lam": (0.1, 0.3, 1.0)}

    def loss(self, final: Output, hidden: Sequence[HeadOutput], progress: Tensor) -> Tensor:
        teacher = (final.logits.detach() / self.temperature).softmax(dim=1)
        losses = [
            (1 - self.teacher_share) * head.cross_entropy
            + self.teacher_share
            * head.mean(cross_entropy(head.logits / self.temperature, teacher, reduction="none"))
            for head in hidden
        ]
        return final.cross_entropy + sum_weighted_losses(self.lam, losses)

    def classifier(self, shape: tuple[int, ...], num_classes: int, kind: str) -> nn.Module:
        return build_deep_head(shape, num_classes)
