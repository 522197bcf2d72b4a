"""Winograd convolution for layers with many channels (Lavin and Gray, 2016).

A 4 × 4 tile of outputs depends on a patch of 6 × 6 inputs, or 8 × 8 with a 5 × 5 kernel. In the
Winograd domain the convolution is an elementwise product, or a matrix product over channels:
36 multiplications instead of 144, or 64 instead of 400. torch's CPU kernels use the direct method.
"""

import math
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.overrides import TorchFunctionMode

TILE_SIZE = 4
INTERPOLATION_POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)  # small, to limit rounding error
MIN_CHANNELS = 64  # below this, the transforms cost more than they save
MIN_TILES = 64  # per batch, to amortize the kernel transform
TILE_CHUNK_SIZE = 256  # small enough to fit in the CPU cache


class WinogradConvolutions(TorchFunctionMode):
    """Context manager that routes eligible `nn.Conv2d` calls to `convolve`. Modifies no model."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.conv2d and not kwargs and _is_eligible(args):
            return convolve(*args[:3])
        return func(*args, **kwargs or {})


def convolve(maps: Tensor, kernels: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `conv2d` with stride 1 and "same" padding by Winograd's method."""
    pixels = _Convolve.apply(maps.permute(0, 2, 3, 1), kernels)  # (B, H, W, C)
    return (pixels if bias is None else pixels + bias).permute(0, 3, 1, 2)


def _is_eligible(args: tuple[Any, ...]) -> bool:
    """Return True if `convolve` supports the `torch.conv2d` arguments `args` and is faster."""
    if len(args) != 7:  # nn.Conv2d passes all seven arguments; a direct call may not
        return False
    maps, kernels, _, stride, padding, dilation, groups = args
    kernel_size = kernels.shape[-1]
    same_padding = (kernel_size // 2,) * 2
    preserves_size = (stride, padding, dilation, groups) == ((1, 1), same_padding, (1, 1), 1)
    if not preserves_size or maps.dim() != 4 or kernels.shape[2:] not in ((3, 3), (5, 5)):
        return False
    batch_size, _, height, width = maps.shape
    tile_count = _count_tiles(height) * _count_tiles(width)
    halves_multiplications = (
        2 * tile_count * (TILE_SIZE + kernel_size - 1) ** 2 <= height * width * kernel_size**2
    )
    is_large = min(kernels.shape[:2]) >= MIN_CHANNELS and batch_size * tile_count >= MIN_TILES
    return halves_multiplications and is_large


class _Transforms(NamedTuple):
    """One-dimensional transform matrices into the Winograd domain, applied along both axes."""

    patch: Tensor
    kernel: Tensor
    tile: Tensor


@cache
def _build_transforms(kernel_size: int, dtype: torch.dtype) -> _Transforms:
    point_count = TILE_SIZE + kernel_size - 1
    nodes = torch.tensor(INTERPOLATION_POINTS[: point_count - 1], dtype=torch.float64)

    def build_vandermonde(term_count: int) -> Tensor:
        """Return the matrix that evaluates a polynomial at `nodes` and at infinity."""
        return torch.vstack([nodes[:, None] ** torch.arange(term_count), torch.eye(term_count)[-1]])

    patch, kernel, tile = map(build_vandermonde, (point_count, kernel_size, TILE_SIZE))
    return _Transforms(patch.inverse().T.to(dtype), kernel.to(dtype), tile.to(dtype))


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pixels: Tensor, kernels: Tensor) -> Tensor:
        ctx.save_for_backward(pixels, kernels)
        kernel_size = kernels.shape[-1]
        transforms = _build_transforms(kernel_size, pixels.dtype)
        weights = _to_winograd(transforms.kernel, kernels.permute(2, 3, 0, 1))  # (points, out, in)
        result = pixels.new_empty(*pixels.shape[:3], len(kernels))
        for chunk, out in _split_into_chunks(pixels, result):
            values = _to_winograd(transforms.patch, _extract_patches(chunk, kernel_size))
            _write_inverse_transform(values @ weights.mT, transforms, out)
        return result

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor]:
        """Compute both gradients. The input's is a convolution with kernels rotated by 180°."""
        pixels, kernels = ctx.saved_tensors
        kernel_size = kernels.shape[-1]
        transforms = _build_transforms(kernel_size, pixels.dtype)
        rotated_transform = transforms.kernel.flip(1)
        weights = _to_winograd(rotated_transform, kernels.permute(2, 3, 0, 1))
        grad_pixels, grad_weights = pixels.new_empty(pixels.shape), torch.zeros_like(weights)
        for chunk, grad_chunk, out in _split_into_chunks(pixels, grad_output, grad_pixels):
            grad_patches = _extract_patches(grad_chunk, kernel_size)
            values = _to_winograd(transforms.patch, grad_patches)  # (points, tiles, out)
            _write_inverse_transform(values @ weights, transforms, out)
            input_tiles = _extract_patches(chunk, kernel_size=1)
            grad_weights.baddbmm_(values.mT, _to_winograd(transforms.tile, input_tiles))
        grad_kernels = _transform_both_axes(rotated_transform.T, grad_weights)
        grad_kernels = grad_kernels.view(kernel_size, kernel_size, *kernels.shape[:2])
        return grad_pixels, grad_kernels.permute(2, 3, 0, 1)


def _count_tiles(length: int) -> int:
    return math.ceil(length / TILE_SIZE)


def _split_into_chunks(*batches: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Split `batches` along the sample axis into chunks of about `TILE_CHUNK_SIZE` tiles."""
    _, height, width, _ = batches[0].shape
    samples_per_chunk = math.ceil(TILE_CHUNK_SIZE / _count_tiles(height) / _count_tiles(width))
    return zip(*(batch.split(samples_per_chunk) for batch in batches), strict=True)


def _extract_patches(pixels: Tensor, kernel_size: int) -> Tensor:
    """Return the input patch of each tile: (patch_size, patch_size, B, rows, columns, C)."""
    _, height, width, _ = pixels.shape
    padding, patch_size = kernel_size // 2, TILE_SIZE + kernel_size - 1
    right, bottom = padding + -width % TILE_SIZE, padding + -height % TILE_SIZE
    padded = pad(pixels, (0, 0, padding, right, padding, bottom))
    patches = padded.unfold(1, patch_size, TILE_SIZE).unfold(2, patch_size, TILE_SIZE)
    return patches.permute(4, 5, 0, 1, 2, 3)


def _to_winograd(transform: Tensor, blocks: Tensor) -> Tensor:
    """Transform `blocks` (size, size, …, C) to the Winograd domain: (points, flattened …, C)."""
    return _transform_both_axes(transform, blocks).view(len(transform) ** 2, -1, blocks.shape[-1])


def _transform_both_axes(matrix: Tensor, blocks: Tensor) -> Tensor:
    """Multiply each of the first two axes of `blocks` by `matrix`."""
    new_size, size = matrix.shape
    return matrix @ (matrix @ blocks.reshape(size, -1)).view(new_size, size, -1)


def _write_inverse_transform(values: Tensor, transforms: _Transforms, out: Tensor) -> None:
    """Transform `values` back from the Winograd domain and write the tiles into `out`."""
    batch_size, height, width, _ = out.shape
    rows, columns = _count_tiles(height), _count_tiles(width)
    tiles = _transform_both_axes(transforms.tile.T, values)
    tiles = tiles.view(TILE_SIZE, TILE_SIZE, batch_size, rows, columns, -1)
    tiles = tiles.permute(2, 3, 0, 4, 1, 5)  # (B, rows, TILE_SIZE, columns, TILE_SIZE, C)
    pixels = tiles.reshape(batch_size, rows * TILE_SIZE, columns * TILE_SIZE, -1)
    out.copy_(pixels[:, :height, :width])
