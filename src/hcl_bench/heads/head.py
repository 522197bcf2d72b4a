"""Specification of a head: its layer, its target and its gradient scales."""

from dataclasses import dataclass

FINE = "fine"  # the target of a head that predicts the classes themselves
OUTPUT = "output"  # the name of the backbone's output; reserved among head names


@dataclass(frozen=True)
class Head:
    """A classifier on a hidden layer. Never change the defaults: run ids omit them."""

    layer: str
    target: str = FINE
    parents: tuple[int, ...] | None = None  # for a coarse target, the group of each class
    kind: str = "scaled"
    own_gradient_scale: float = 1.0  # scales this head's gradient as it enters the backbone
    later_gradient_scale: float = 1.0  # scales the gradient that its layer gets from later layers
    channels_last: bool = False  # whether its layer returns maps as (B, H, W, C)

    @property
    def name(self) -> str:
        return self.layer if self.target == FINE else f"{self.layer}:{self.target}"
