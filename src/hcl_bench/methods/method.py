"""Base class of methods: hyperparameters, head selection and a loss."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from pydantic import BaseModel, ConfigDict, ValidationError
from torch import Tensor, nn

from hcl_bench.errors import UserError
from hcl_bench.heads.classifiers import LinearClassifier
from hcl_bench.heads.head import Head
from hcl_bench.settings.points import freeze_value


@dataclass(frozen=True, kw_only=True)
class Output:
    """The logits, labels and cross-entropy of one output on a batch.

    For a method with several views, the batch is their concatenation.
    """

    logits: Tensor  # (B, classes), in float32 at least
    labels: Tensor  # (B,), or probabilities (B, classes)
    cross_entropy: Tensor  # the batch's mean, with any smoothing and class weights
    sample_weights: Tensor | None = None  # (B,): class weights, and 0 for an ignored label
    sample_indices: Tensor | None = None  # (B,): each sample's index in the training split
    views: tuple[Self, ...] = ()  # this output on each view alone, if there are several

    @property
    def probabilities(self) -> Tensor:
        """The labels as probabilities (B, classes)."""
        if self.labels.dim() == 2:
            return self.labels
        return torch.zeros_like(self.logits).scatter(1, self.labels[:, None], 1)

    def mean(self, losses: Tensor) -> Tensor:
        """Average per-sample `losses` with the same sample weights as `cross_entropy`."""
        return compute_weighted_mean(losses, self.sample_weights)


def compute_weighted_mean(losses: Tensor, weights: Tensor | None) -> Tensor:
    return losses.mean() if weights is None else (losses * weights).sum() / weights.sum()


@dataclass(frozen=True, kw_only=True)
class HeadOutput(Output):
    """The `Output` of a head. For a coarse head, `labels` are the coarse labels.

    If the head is not a classifier, `logits` is its output and `cross_entropy` is None.
    """

    head: Head
    layer: nn.Module  # the module whose output it read
    features: Tensor | None = None  # (B, *shape): the head's input, with its gradient


class Method(BaseModel):
    """A training method. Subclasses define `loss`.

    Annotated attributes are hyperparameters, validated against their types. `search` maps each
    hyperparameter that a study tunes to its candidate values.
    """

    model_config = ConfigDict(frozen=True, strict=True, extra="forbid", allow_inf_nan=False)

    search: ClassVar[Mapping[str, Sequence[Any]]] = {}
    has_closing_phase: ClassVar[bool] = False  # whether heads then train on a frozen backbone
    view_count: ClassVar[int] = 1  # independently augmented views of each sample in a step
    state: ClassVar[Any] = None  # in a run's copy of the method, the module from `build_state`

    def __init__(self, **hyperparameters: Any) -> None:
        try:
            super().__init__(
                **{name: freeze_value(value) for name, value in hyperparameters.items()}
            )
        except ValidationError as error:
            detail = error.errors()[0]
            name = "".join(map(str, detail["loc"][:1]))
            prefix = f"{name} is {hyperparameters.get(name, 'missing')}: " * bool(name)
            raise UserError(f"{type(self).__name__}: {prefix}{detail['msg'].lower()}") from error

    def heads(self, offered: Sequence[Head]) -> Sequence[Head]:
        """Return the heads to train. `offered` has one head per selected layer."""
        return offered

    def classifier(self, shape: tuple[int, ...], num_classes: int, kind: str) -> nn.Module:
        """Create a module that maps features (B, *shape) to logits (B, num_classes).

        A module with another output size, or with `is_classifier = False`, is not a classifier:
        it has no cross-entropy, accuracy or early exit.
        """
        return LinearClassifier(shape, num_classes, kind)

    def build_state(
        self, shapes: Sequence[tuple[int, ...]], num_classes: int, sample_count: int
    ) -> nn.Module | None:
        """Create the module that `loss` reads as `self.state`. Each run builds its own.

        Its parameters are trained, and its parameters and buffers are checkpointed. `shapes` has
        each head's feature shape, and `sample_count` is the size of the training split.
        """
        return None

    @abstractmethod
    def loss(self, final: Output, hidden: Sequence[HeadOutput], progress: Tensor) -> Tensor:
        """Return the scalar loss. `progress` increases from 0 to 1 over training.

        `progress` is a device tensor. Never branch on it: a CUDA graph replays only the branch that
        it captured.
        """
