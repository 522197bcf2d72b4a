"""The baseline: no heads.

loss = CE(output, y)
"""

from collections.abc import Sequence

from torch import Tensor

from hcl_bench.heads.head import Head
from hcl_bench.methods.method import HeadOutput, Method, Output


class Baseline(Method):
    """Standard training on the final output."""

    def heads(self, offered: Sequence[Head]) -> Sequence[Head]:
        return []

    def loss(self, final: Output, hidden: Sequence[HeadOutput], progress: Tensor) -> Tensor:
        return final.cross_entropy
