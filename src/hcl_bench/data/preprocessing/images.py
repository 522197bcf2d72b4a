"""Resizing image arrays and converting their channels."""

import math

import numpy as np
import psutil
import torch
from torch.nn.functional import interpolate

from hcl_bench.data.limits import check_size
from hcl_bench.errors import UserError
from hcl_bench.settings.schema import DatasetSettings

LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], dtype=np.float32)


def conform_images(
    splits: list[np.ndarray], settings: DatasetSettings, interpolation: str
) -> list[np.ndarray]:
    """Convert `splits` to `dataset.image_size` and `dataset.channels`, if they are images."""
    if splits[0].ndim != 4:
        return splits
    _, height, width, channels = splits[0].shape
    if settings.channels and channels not in (1, 3):
        raise UserError(
            f"dataset.channels={settings.channels} needs 1 or 3 channels, got {channels}"
        )
    size = settings.image_size
    shape = settings.channels or channels, size or height, size or width
    byte_count = sum(map(len, splits)) * math.prod(shape) * splits[0].itemsize
    if settings.name == "custom":
        check_size(byte_count, settings.max_gb)
    elif byte_count > psutil.virtual_memory().total / 2:
        raise UserError(
            f"the images would take {byte_count / 1e9:.3g} GB, over half of this machine's "
            "memory: lower dataset.image_size or train_size"
        )
    return [convert_images(images, *shape, interpolation) for images in splits]


def as_image_batch(array: np.ndarray) -> np.ndarray:
    """Convert (N, H, W), (N, C, H, W) or (N, H, W, C) to (N, H, W, C).

    Of axes 1 and 3, the shorter is taken as the channel axis.
    """
    if array.ndim == 3:
        return array[..., None]
    return array.transpose(0, 2, 3, 1) if array.shape[1] < array.shape[3] else array


def convert_images(
    images: np.ndarray, channels: int, height: int, width: int, interpolation: str = "bilinear"
) -> np.ndarray:
    """Resize (N, H, W, C) `images`, and convert between RGB and grayscale to match `channels`."""
    if images.shape[1:3] != (height, width):
        tensor = torch.from_numpy(np.ascontiguousarray(images)).permute(0, 3, 1, 2)
        antialias = interpolation not in ("nearest", "nearest-exact", "area")
        tensor = interpolate(tensor, (height, width), mode=interpolation, antialias=antialias)
        if interpolation != "bilinear" and tensor.is_floating_point():
            # Bicubic overshoots, and the range of the pixels decides how they are standardized.
            bounds = (limit(images, (1, 2, 3), keepdims=True) for limit in (np.min, np.max))
            tensor = tensor.clamp(*map(torch.from_numpy, bounds))
        images = tensor.permute(0, 2, 3, 1).numpy()
    if (images.shape[3], channels) == (1, 3):
        images = images.repeat(3, axis=3)
    elif (images.shape[3], channels) == (3, 1):
        gray = (images @ LUMA_WEIGHTS)[..., None]
        images = gray.round().astype(np.uint8) if images.dtype == np.uint8 else gray
    return np.ascontiguousarray(images)
