"""Layers shared by the built-in models, and faster equivalents of torch's layers."""

from typing import Any

import torch
from torch import Tensor, nn

from hcl_bench.errors import UserError


def flatten_features(features: Tensor) -> Tensor:
    """Flatten to (B, D). Maps use (H, W, C) order, which needs no copy in channels-last format."""
    if features.dim() == 4:
        features = features.permute(0, 2, 3, 1)
    return features.reshape(features.shape[0], -1)


class Flatten(nn.Module):
    def forward(self, features: Tensor) -> Tensor:
        return flatten_features(features)


def activate_and_pool(
    activation: nn.Module, pooling: str, size: int, ceil_mode: bool = False
) -> list[nn.Module]:
    if pooling == "max":
        # A monotonic activation commutes with max-pooling, after which it has 1/4 of the inputs.
        return [nn.MaxPool2d(size, stride=2, ceil_mode=ceil_mode), activation]
    if pooling == "average":
        return [activation, nn.AvgPool2d(size, stride=2, ceil_mode=ceil_mode)]
    raise UserError(f"model.pooling has {pooling}, but allows only max or average")


def require_image_shape(model: str, input_shape: tuple[int, ...]) -> tuple[int, ...]:
    if len(input_shape) != 3:
        raise UserError(f"model={model} needs images, got shape {input_shape}: use model=mlp")
    return input_shape


class ResponseNorm(nn.Module):
    """`nn.LocalResponseNorm` with β = 0.75, its window summed by a banded matrix product.

    With `divide_alpha=False`, α multiplies the window's sum of squares instead of its mean.
    """

    band: Tensor

    def __init__(
        self, channels: int, window: int = 9, alpha: float = 1e-3, divide_alpha: bool = True
    ) -> None:
        super().__init__()
        channel = torch.arange(channels)
        in_window = (channel[:, None] - channel).abs() <= window // 2
        scale = alpha / window if divide_alpha else alpha
        self.register_buffer("band", in_window * scale, persistent=False)

    def forward(self, maps: Tensor) -> Tensor:
        pixels = maps.permute(0, 2, 3, 1)  # (B, H, W, C)
        return _ResponseNormFunction.apply(pixels, self.band.to(maps.dtype)).permute(0, 3, 1, 2)


class _ResponseNormFunction(torch.autograd.Function):
    """y = x · s^−¾ with s = 1 + x² @ band. Its backward takes a third of autograd's passes."""

    @staticmethod
    def forward(ctx: Any, pixels: Tensor, band: Tensor) -> Tensor:
        inverse_root = ((pixels * pixels) @ band).add_(1).rsqrt_()
        factor = inverse_root.sqrt().mul_(inverse_root)
        ctx.save_for_backward(pixels, band, inverse_root, factor)
        return pixels * factor

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        pixels, band, inverse_root, factor = ctx.saved_tensors
        direct = grad_output * factor
        through_sum = (direct * pixels).mul_(inverse_root).mul_(inverse_root) @ band
        return direct.addcmul_(pixels, through_sum, value=-1.5), None


class LocallyConnected(nn.Module):
    """A 3×3 convolution with separate weights at each position."""

    def __init__(self, channels: int, out_channels: int, height: int, width: int) -> None:
        super().__init__()
        bound = (9 * channels) ** -0.5
        self.weight = nn.Parameter(torch.empty(height * width, 9 * channels, out_channels))
        self.bias = nn.Parameter(torch.zeros(out_channels))
        nn.init.uniform_(self.weight, -bound, bound)

    def forward(self, maps: Tensor) -> Tensor:
        patches = nn.functional.unfold(maps, 3, padding=1)  # (B, 9C, HW)
        responses = torch.einsum("bip,pio->bpo", patches, self.weight) + self.bias
        return responses.unflatten(1, maps.shape[2:]).permute(0, 3, 1, 2)


class PooledClassifier(nn.Linear):
    def forward(self, maps: Tensor) -> Tensor:
        # A mean, because adaptive pooling's backward pass is nondeterministic on CUDA.
        return super().forward(maps.mean(dim=(2, 3)))
