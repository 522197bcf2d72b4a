"""A control without heads, which tests whether regularization alone explains a gain.

loss = CE(output, (1 − ε) · y + ε / classes)
"""

from collections.abc import Sequence

from pydantic import Field
from torch import Tensor
from torch.nn.functional import cross_entropy

from hcl_bench.methods.baseline import Baseline
from hcl_bench.methods.method import HeadOutput, Output


class LabelSmoothing(Baseline):
    """The baseline with a tuned ε."""

    label_smoothing: float = Field(default=0.1, ge=0, lt=1)
    search = {"label_smoothing": (0.05, 0.1, 0.2)}

    def loss(self, final: Output, hidden: Sequence[HeadOutput], progress: Tensor) -> Tensor:
        smoothing = self.label_smoothing
        return final.mean(
            cross_entropy(final.logits, final.labels, reduction="none", label_smoothing=smoothing)
        )
