"""The CIFAR-10 network of Hinton et al. (2012)."""

from collections.abc import Sequence

from torch import nn

from hcl_bench.errors import UserError
from hcl_bench.models.layers import (
    Flatten,
    LocallyConnected,
    ResponseNorm,
    activate_and_pool,
    require_image_shape,
)


class HintonNet(nn.Sequential):
    """With `divide_alpha`, α is divided by the window size, as in torch but not in Hinton et al."""

    def __init__(
        self,
        input_shape: tuple[int, ...],
        num_classes: int,
        pooling: Sequence[str] = ("max", "max", "max"),
        dropout: bool = False,
        divide_alpha: bool = True,
    ) -> None:
        super().__init__()
        if not isinstance(pooling, list | tuple) or len(pooling) != 3:
            raise UserError(f"model.pooling is {pooling}, but must list max or average three times")
        channels, height, width = require_image_shape("hinton", input_shape)

        for depth, kind in enumerate(pooling, start=1):
            layer = nn.Sequential(
                nn.Conv2d(channels, 64, 5, padding=2),
                *activate_and_pool(nn.ReLU(), kind, 3, ceil_mode=True),
            )
            if depth < 3:
                layer.append(ResponseNorm(64, divide_alpha=divide_alpha))
            self.add_module(f"conv{depth}", layer)
            channels, height, width = 64, height // 2, width // 2  # 32, 16, 8, 4
        if dropout:
            local = LocallyConnected(channels, 16, height, width)
            self.local = nn.Sequential(local, nn.ReLU(), nn.Dropout(0.5))
            channels = 16
        self.output = nn.Sequential(Flatten(), nn.Linear(channels * height * width, num_classes))
