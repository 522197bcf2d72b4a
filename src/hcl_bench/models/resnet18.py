"""ResNet18 (He et al., 2016), with the usual stem for small images."""

from torch import Tensor, nn
from torchvision.models.resnet import BasicBlock, conv3x3

from hcl_bench.errors import UserError, format_list
from hcl_bench.models.layers import PooledClassifier, require_image_shape

INITS = ("he", "zero_residual", "uniform")


class ResNet18(nn.Sequential):
    def __init__(
        self, input_shape: tuple[int, ...], num_classes: int, width: int = 64, init: str = "he"
    ) -> None:
        super().__init__()
        if type(width) is not int or width < 1:
            raise UserError(f"model.width is {width}, but must be a positive integer")
        if init not in INITS:
            raise UserError(f"model.init is {init}, but must be one of {format_list(INITS)}")
        first = conv3x3(require_image_shape("resnet18", input_shape)[0], width)
        self.stem = nn.Sequential(first, nn.BatchNorm2d(width), nn.ReLU(inplace=True))
        channels = width
        for depth, factor in enumerate((1, 1, 2, 2, 4, 4, 8, 8), start=1):
            self.add_module(f"block{depth}", _make_block(channels, factor * width))
            channels = factor * width
        self.output = PooledClassifier(channels, num_classes)

        for module in self.modules():
            if isinstance(module, nn.Conv2d) and init != "uniform":  # torch's default
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
            if isinstance(module, BasicBlock) and init == "zero_residual":
                nn.init.zeros_(module.bn2.weight)


def _make_block(channels: int, out_channels: int) -> BasicBlock:
    if out_channels == channels:
        return BasicBlock(channels, out_channels)
    shortcut = nn.Sequential(
        Shortcut(channels, out_channels, 1, stride=2, bias=False), nn.BatchNorm2d(out_channels)
    )
    return BasicBlock(channels, out_channels, stride=2, downsample=shortcut)


class Shortcut(nn.Conv2d):
    def forward(self, maps: Tensor) -> Tensor:
        if self.in_channels >= 16:
            return super().forward(maps)
        # With few channels in channels-last format, torch's strided 1 × 1 convolution aborts
        # the process on AVX2.
        return nn.functional.conv2d(maps[:, :, ::2, ::2], self.weight)
