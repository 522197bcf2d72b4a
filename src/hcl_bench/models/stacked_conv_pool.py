"""Convolution and 2 × 2 max-pooling of few channels under `torch.vmap`, on a CPU.

vmap's own rules lose the channels-last layout, and are slower than a loop over the M members.
"""

from functools import lru_cache
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import conv2d, embedding_bag, max_pool2d, pad
from torch.nn.grad import conv2d_weight

VECTOR_WIDTH = 8  # floats in an AVX2 register; torch's kernels are slow on a remainder
SAMPLE_CHUNK_SIZE = 32  # so that the unpooled maps stay in the CPU cache


class StackedConvPool(torch.autograd.Function):
    """`max_pool2d(conv2d(images, kernels, bias), 2)`, where vmap batches `kernels` and `bias`."""

    @staticmethod
    def setup_context(*_: Any, **__: Any) -> None:
        """Do nothing: `vmap` replaces the forward pass, and autograd records its operations."""

    @staticmethod
    def vmap(_info: Any, axes: tuple[Any, ...], *tensors: Tensor) -> tuple[Tensor, int]:  # type: ignore[override]
        convolve = _convolve_shared_images if axes[0] is None else _ConvolveMemberImages.apply
        pixels = convolve(
            *(
                x if axis is None else x.movedim(axis, 0)
                for x, axis in zip(tensors, axes, strict=True)
            )
        )
        return pixels.permute(0, 1, 4, 2, 3), 0


def _convolve_shared_images(images: Tensor, kernels: Tensor, biases: Tensor) -> Tensor:
    """Return the pooled maps (M, B, H, W, C), from one convolution with all members' kernels."""
    channel_count = biases.numel()
    padding = (0, -channel_count % VECTOR_WIDTH)
    wide_kernels = pad(kernels.flatten(0, 1), (0, 0) * 3 + padding)
    wide_kernels = wide_kernels.to(memory_format=torch.channels_last)
    wide_bias, chunks = pad(biases.flatten(), padding), []
    for chunk in images.split(SAMPLE_CHUNK_SIZE):
        pixels = max_pool2d(conv2d(chunk, wide_kernels, wide_bias), 2).permute(0, 2, 3, 1)
        chunks.append(pixels[..., :channel_count].unflatten(3, biases.shape).movedim(3, 0))
    return torch.cat(chunks, dim=1)


class _ConvolveMemberImages(torch.autograd.Function):
    """Maps each member's images (M, B, C, H, W) to its pooled maps (M, B, H, W, C)."""

    @staticmethod
    def forward(ctx: Any, images: Tensor, kernels: Tensor, biases: Tensor) -> Tensor:
        members = zip(images, kernels, biases, strict=True)
        outputs = [max_pool2d(conv2d(*member), 2, return_indices=True) for member in members]
        ctx.save_for_backward(images, kernels, *(indices for _, indices in outputs))
        return torch.stack([maps.permute(0, 2, 3, 1) for maps, _ in outputs])

    @staticmethod
    def backward(ctx: Any, grad_pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        images, kernels, *indices = ctx.saved_tensors
        grad_maps = grad_pixels.contiguous().permute(0, 1, 4, 2, 3)
        members = zip(images, kernels, _shift_kernels(kernels), grad_maps, indices, strict=True)
        grad_images, grad_kernels = zip(*(_compute_gradients(*m) for m in members), strict=True)
        grad_biases = grad_pixels.sum((1, 2, 3))
        return torch.stack(grad_images).movedim(4, 2), torch.stack(grad_kernels), grad_biases


def _shift_kernels(kernels: Tensor) -> Tensor:
    """Return each kernel at the 4 offsets of a pooling window: (M, out · 4, patch pixels · in)."""
    shifted = [
        pad(kernels, (column, 1 - column, row, 1 - row)).permute(0, 1, 3, 4, 2)
        for row, column in product((0, 1), repeat=2)
    ]
    return torch.stack(shifted, dim=2).flatten(3).flatten(1, 2)


def _compute_gradients(
    images: Tensor, kernels: Tensor, shifted_kernels: Tensor, grad_maps: Tensor, indices: Tensor
) -> tuple[Tensor, Tensor]:
    """Return one member's gradients of `images`, as (B, H, W, C), and of `kernels`.

    Only each pooling window's maximum, at `indices`, has a gradient. So the gradient of the
    window's input patch is a weighted sum of one shifted kernel for each output channel, which
    takes a third of the time of torch's transposed convolution.
    """
    batch_size, channel_count, height, width = images.shape
    map_count, _, kernel_height, kernel_width = kernels.shape
    rows, columns = height - kernel_height + 1, width - kernel_width + 1
    maps = images.new_empty(batch_size, rows, columns, map_count).permute(0, 3, 1, 2)
    grad_unpooled = torch.ops.aten.max_pool2d_with_indices_backward(
        grad_maps, maps, 2, 2, 0, 1, False, indices
    )
    grad_kernels = conv2d_weight(images, kernels.shape, grad_unpooled)

    window_offsets = torch.arange(rows)[:, None] % 2 * 2 + torch.arange(columns) % 2
    offsets = window_offsets.flatten().index_select(0, indices.permute(0, 2, 3, 1).flatten())
    bags = offsets.view(-1, map_count).add_(4 * torch.arange(map_count))  # (windows, out)
    weights = grad_maps.permute(0, 2, 3, 1).reshape(bags.shape)
    grad_patches = embedding_bag(bags, shifted_kernels, mode="sum", per_sample_weights=weights)
    patch_pixels, bag_offsets = _group_patch_pixels(
        (batch_size, height, width), kernel_height + 1, kernel_width + 1
    )
    grad_images = embedding_bag(
        patch_pixels, grad_patches.view(-1, channel_count), bag_offsets, mode="sum"
    )
    return grad_images.view(batch_size, height, width, channel_count), grad_kernels


@lru_cache(maxsize=1)
def _group_patch_pixels(
    shape: tuple[int, int, int], patch_height: int, patch_width: int
) -> tuple[Tensor, Tensor]:
    """Return `embedding_bag`'s indices and offsets that sum patches at stride 2 into images.

    `shape` is (B, H, W). This is `fold` for channels-last patches.
    """
    pixels = torch.arange(shape[0] * shape[1] * shape[2])
    patches = pixels.view(shape).unfold(1, patch_height, 2).unfold(2, patch_width, 2)
    sorted_pixels, indices = patches.flatten().sort(stable=True)
    return indices, torch.searchsorted(sorted_pixels, pixels)
