"""Fused convolution and max-pooling, which is faster on a CPU for few output channels.

Six channels do not fill a vector register, so LeNet-5's first layer takes half of its step. One
strided convolution with the kernel at eight offsets computes the same values in 48 channels.
"""

from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, max_pool2d, pad

from hcl_bench.models.stacked_conv_pool import StackedConvPool

MIN_BATCH_SIZE = 16  # amortizes shifting the kernels
MAX_CHANNELS = 7  # more fill a vector register without fusing


class ConvolveAndPool(nn.Sequential):
    """A convolution, a 2 × 2 max-pooling and an activation, in that order."""

    def forward(self, images: Tensor) -> Tensor:
        convolution: Any
        convolution, pooling, activation = self
        has_hooks = convolution._forward_hooks or pooling._forward_hooks
        if has_hooks or torch.compiler.is_compiling():
            return super().forward(images)
        if torch._C._functorch.is_batchedtensor(convolution.weight):  # in a stack of trials
            rows, columns = convolution.padding
            images = pad(images, (columns, columns, rows, rows)) if rows or columns else images
            return activation(StackedConvPool.apply(images, convolution.weight, convolution.bias))
        if convolution.out_channels > MAX_CHANNELS or not _should_fuse(images, convolution):
            return super().forward(images)
        # (row, column) within a pooling window, and the index of two adjacent windows
        kernels = [
            pad(convolution.weight, (column + 2 * window, 3 - column - 2 * window, row, 1 - row))
            for row, column, window in product((0, 1), repeat=3)
        ]
        shifted = conv2d(images, torch.cat(kernels), None, (2, 4), convolution.padding)
        batch_size, _, height, half_width = shifted.shape  # (B, 8C, H / 2, W / 4)
        windows = shifted.permute(0, 2, 3, 1).reshape(batch_size, height * half_width, 4, -1)
        pooled = max_pool2d(windows.permute(0, 3, 1, 2), (1, 4))  # (B, 2C, pixels, 1)
        pixels = pooled.permute(0, 2, 3, 1).reshape(batch_size, height, 2 * half_width, -1)
        return activation((pixels + convolution.bias.to(pixels.dtype)).permute(0, 3, 1, 2))


def _should_fuse(images: Tensor, convolution: Any) -> bool:
    if not (images.is_cpu and images.dim() == 4 and len(images) >= MIN_BATCH_SIZE):
        return False
    width = images.shape[3] + 2 * convolution.padding[1] - convolution.kernel_size[1] + 1
    return width % 4 < 2 and images.is_contiguous(memory_format=torch.channels_last)
