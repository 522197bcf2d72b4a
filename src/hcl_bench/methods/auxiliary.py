"""GoogLeNet's auxiliary classifiers (Szegedy et al., arXiv 1409.4842).

loss = CE(output, y) + Σ_j λ_j · CE(head_j, y)
head = pool to 4 × 4, 1 × 1 convolution, dense layer, dropout, linear classifier
"""

import math

from pydantic import Field
from torch import nn

from hcl_bench.heads.classifiers import Pooling
from hcl_bench.methods.hcl import HCL
from hcl_bench.methods.weights import HeadWeights


class Auxiliary(HCL):
    """The HCL loss with nonlinear heads."""

    lam: HeadWeights = 0.3
    dropout: float = Field(default=0.7, ge=0, lt=1)

    def classifier(self, shape: tuple[int, ...], num_classes: int, kind: str) -> nn.Module:
        pooling = Pooling(shape)
        channels, *spatial_shape = pooling.shape  # (C, 4, 4) at most, or (D,)
        # GoogLeNet projects 512 channels to 128, and then to 1,024 units.
        out_channels = min(128, max(16, channels // 4))
        return nn.Sequential(
            pooling,
            nn.Conv2d(channels, out_channels, 1)
            if spatial_shape
            else nn.Linear(channels, out_channels),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(out_channels * math.prod(spatial_shape), 8 * out_channels),
            nn.ReLU(),
            nn.Dropout(self.dropout),
            nn.Linear(8 * out_channels, num_classes),
        )
