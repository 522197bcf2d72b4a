"""Transforms of a whole training batch: the user's `batch_transform`, and then mixup."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from hcl_bench.data.lazy_samples import use_seed
from hcl_bench.errors import UserError
from hcl_bench.inputs import Inputs
from hcl_bench.methods.outputs import select_view
from hcl_bench.settings.functions import UserFunction
from hcl_bench.settings.schema import Recipe

Transform = Callable[[Any, Tensor], Any]


def build_batch_transforms(
    recipe: Recipe, class_count: int, device: torch.device
) -> list[Transform]:
    transforms = []
    if isinstance(recipe.batch_transform, UserFunction):
        transform = deepcopy(recipe.batch_transform.function)  # an object's state is per run
        transforms.append(transform.to(device) if isinstance(transform, nn.Module) else transform)
    if recipe.mixup_alpha:
        transforms.append(_build_mixup(recipe.mixup_alpha, class_count))
    return transforms


def apply_batch_transforms(
    transforms: list[Transform], inputs: Inputs, labels: Tensor, view_count: int, seed: list[int]
) -> tuple[Inputs, Tensor]:
    """Transform each view of a batch separately.

    `seed` fixes the draws from Python, NumPy and torch, so they are equal in all variants.
    """
    views = []
    with use_seed(int(np.random.SeedSequence(seed).generate_state(1)[0])):
        for index in range(view_count):
            view = select_view((inputs, labels), index, view_count)
            for transform in transforms:
                view = transform(*view)
                if not (isinstance(view, tuple | list) and len(view) == 2):
                    raise UserError(
                        f"batch_transform returned a {type(view).__name__}, but must return "
                        "(inputs, labels)"
                    )
            views.append(tuple(view))
    return tree_map(lambda *parts: torch.cat(parts), *views) if view_count > 1 else views[0]


def _build_mixup(alpha: float, class_count: int) -> Transform:
    from torchvision.transforms.v2 import MixUp  # slow to import

    mixup = MixUp(alpha=alpha, num_classes=class_count)

    def mix_batch(inputs: Inputs, labels: Tensor) -> tuple[Tensor, Tensor]:
        if not (isinstance(inputs, Tensor) and inputs.is_floating_point()):
            raise UserError(
                f"mixup_alpha is {alpha:g}, but must be 0 unless the input is one float tensor: "
                "mix other inputs in a batch_transform"
            )
        images = inputs if inputs.dim() == 4 else inputs.reshape(len(inputs), -1, 1, 1)
        images, probabilities = mixup(images, labels)  # MixUp accepts only (B, C, H, W)
        return images.reshape(inputs.shape), probabilities

    return mix_batch
