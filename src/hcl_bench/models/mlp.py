"""The multilayer perceptron of Tushar (2015)."""

import math
from collections.abc import Sequence
from typing import Annotated

from pydantic import Field
from torch import nn

from hcl_bench.models.layers import Flatten
from hcl_bench.settings.constraints import PositiveInt, validate_value


class MLP(nn.Sequential):
    def __init__(
        self,
        input_shape: tuple[int, ...],
        num_classes: int,
        widths: Sequence[int] = (300, 200, 200, 130),
    ) -> None:
        super().__init__()
        validate_value("model.widths", widths, Annotated[list[PositiveInt], Field(min_length=1)])
        self.flatten = Flatten()
        in_features = math.prod(input_shape)
        for depth, width in enumerate(widths, start=1):
            self.add_module(
                f"dense{depth}", nn.Sequential(nn.Linear(in_features, width), nn.ReLU())
            )
            in_features = width
        self.output = nn.Linear(in_features, num_classes)
