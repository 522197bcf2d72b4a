"""Modules that map a hidden layer's output to logits."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from hcl_bench.errors import UserError
from hcl_bench.models.layers import PooledClassifier, flatten_features

POOLED_SIDE = 4
MAX_FULL_LR_WIDTH = 64
MIN_HEAD_WIDTH, MAX_HEAD_WIDTH = 32, 512


def pool_features(features: Tensor) -> Tensor:
    """Average a sequence over its tokens, or average-pool feature maps to at most 4 × 4."""
    if features.dim() == 3:  # (B, tokens, D)
        return features.mean(dim=1)
    if features.dim() == 4:  # (B, C, H, W)
        window = [math.ceil(side / POOLED_SIDE) for side in features.shape[2:]]
        return functional.avg_pool2d(features, window, ceil_mode=True)
    return features


class Pooling(nn.Module):
    """`pool_features` as a module whose output has the same `shape` at any input resolution."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.spatial_shape = shape[1:]
        self.shape = tuple(pool_features(torch.empty(1, *shape, device="meta")).shape[1:])

    def forward(self, features: Tensor) -> Tensor:
        if features.dim() == 4 and features.shape[2:] != self.spatial_shape:
            return functional.adaptive_avg_pool2d(features, (self.shape[1], self.shape[2]))
        return pool_features(features)


class LinearClassifier(nn.Module):
    """A linear head. `shape` is the shape of one sample's features.

    Any classifier can define `lr_scale`, a factor on its learning rate.
    """

    def __init__(self, shape: tuple[int, ...], num_classes: int, kind: str) -> None:
        super().__init__()
        self.pooling = Pooling(shape) if kind == "pooled" else None
        width = math.prod(self.pooling.shape if self.pooling else shape)
        # SGD's step on the logits grows with the squared norm of the input, so with the width.
        self.scale = min(1.0, 4 / math.sqrt(width)) if kind in ("scaled", "pooled") else 1.0
        self.lr_scale = min(1.0, MAX_FULL_LR_WIDTH / width) if kind == "slow" else 1.0
        self.linear = nn.Linear(width, num_classes)

    def forward(self, features: Tensor) -> Tensor:
        # The same as scaling the input, without a pass over the whole layer.
        logits = functional.linear(self._to_vectors(features), self.linear.weight)  # (B, classes)
        return torch.add(self.linear.bias, logits, alpha=self.scale)

    def _to_vectors(self, features: Tensor) -> Tensor:
        vectors = flatten_features(self.pooling(features) if self.pooling else features)
        if vectors.shape[1] != self.linear.in_features:
            raise UserError(
                f"a head expected in_features={self.linear.in_features}, got "
                f"{vectors.shape[1]}: use heads.kind=pooled for inputs of variable size"
            )
        return vectors


def build_separable_block(channels: int, out_channels: int) -> nn.Module:
    """Create a depthwise-separable convolution with stride 2."""
    return nn.Sequential(
        nn.Conv2d(channels, channels, 3, stride=2, padding=1, groups=channels, bias=False),
        nn.Conv2d(channels, out_channels, 1, bias=False),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(),
    )


def build_deep_head(
    shape: tuple[int, ...],
    output_width: int,
    build_block: Callable[[int, int], nn.Module] = build_separable_block,
) -> nn.Module:
    """Create blocks that halve feature maps down to 4 × 4, followed by a linear layer.

    `build_block` takes the input and output channels. Other features get one hidden dense layer.
    """
    if len(shape) != 3:
        width = _clamp_width(shape[-1])
        dense = (nn.Linear(shape[-1], width), nn.ReLU(), nn.Linear(width, output_width))
        return nn.Sequential(Pooling(shape), *dense)
    head, channels, side = nn.Sequential(), shape[0], max(shape[1:])
    while side > POOLED_SIDE or not head:
        head.append(build_block(channels, _clamp_width(2 * channels)))
        channels, side = _clamp_width(2 * channels), (side + 1) // 2
    return head.append(PooledClassifier(channels, output_width))


def _clamp_width(width: int) -> int:
    return min(max(width, MIN_HEAD_WIDTH), MAX_HEAD_WIDTH)
