"""Deeply-supervised Knowledge Synergy (Sun et al., 2019).

    loss = Σ_i CE(z_i, y) + Σ_{i ≠ j} KL(softmax(z_j) ‖ softmax(z_i))

z ranges over the output and the heads. The teacher z_j gets no gradient from its KL term.
"""

from collections.abc import Sequence
from itertools import permutations

from pydantic import NonNegativeFloat
from torch import Tensor, nn
from torch.nn.functional import kl_div

from hcl_bench.heads.classifiers import build_deep_head
from hcl_bench.methods.method import HeadOutput, Method, Output


class MutualDistillation(Method):
    """Deep convolutional heads. Every output learns from the labels and from every other one."""

    distillation_weight: NonNegativeFloat = 1.0

    def classifier(self, shape: tuple[int, ...], num_classes: int, kind: str) -> nn.Module:
        return build_deep_head(shape, num_classes, _build_block)

    def loss(self, final: Output, hidden: Sequence[HeadOutput], progress: Tensor) -> Tensor:
        log_probabilities = [output.logits.log_softmax(dim=1) for output in (final, *hidden)]
        divergence = sum(
            final.mean(kl_div(student, teacher.detach(), reduction="none", log_target=True).sum(1))
            for student, teacher in permutations(log_probabilities, 2)
        )
        heads_loss = sum(head.cross_entropy for head in hidden)
        return final.cross_entropy + heads_loss + self.distillation_weight * divergence


def _build_block(channels: int, out_channels: int) -> nn.Module:
    """Create two 3 × 3 convolutions, the first with stride 2."""
    return nn.Sequential(
        nn.Conv2d(channels, out_channels, 3, stride=2, padding=1, bias=False),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(),
        nn.Conv2d(out_channels, out_channels, 3, padding=1, bias=False),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(),
    )
