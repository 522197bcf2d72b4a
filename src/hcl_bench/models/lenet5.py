"""LeNet-5 (LeCun et al., 1998)."""

from torch import nn

from hcl_bench.errors import UserError
from hcl_bench.models.fused_conv_pool import ConvolveAndPool
from hcl_bench.models.layers import Flatten, activate_and_pool, require_image_shape

ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh}


class LeNet5(nn.Sequential):
    def __init__(
        self,
        input_shape: tuple[int, ...],
        num_classes: int,
        activation: str = "relu",
        pooling: str = "max",
    ) -> None:
        super().__init__()
        if activation not in ACTIVATIONS:
            raise UserError(f"model.activation is {activation}, but must be relu or tanh")
        act = ACTIVATIONS[activation]
        channels, height, width = require_image_shape("lenet5", input_shape)
        pad_rows, rows = _compute_padding_and_output_size(height)
        pad_columns, columns = _compute_padding_and_output_size(width)

        first = nn.Conv2d(channels, 6, 5, padding=(pad_rows, pad_columns))
        layer = ConvolveAndPool if pooling == "max" else nn.Sequential
        self.conv1 = layer(first, *activate_and_pool(act(), pooling, 2))  # (6, 14, 14)
        second = nn.Conv2d(6, 16, 5)
        self.conv2 = layer(second, *activate_and_pool(act(), pooling, 2))  # (16, 5, 5)
        # The third kernel covers its whole input, so it is a dense layer, which is faster.
        self.conv3 = nn.Sequential(Flatten(), nn.Linear(16 * rows * columns, 120), act())
        self.dense = nn.Sequential(nn.Linear(120, 84), act())
        self.output = nn.Linear(84, num_classes)


def _compute_padding_and_output_size(side: int) -> tuple[int, int]:
    """Return the padding to 32 pixels (as in LeCun et al.) and the side length after conv2."""
    padding = max(0, (33 - side) // 2)
    return padding, ((side + 2 * padding - 4) // 2 - 4) // 2
