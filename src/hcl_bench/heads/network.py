"""A network with heads. The backbone is shared and never modified."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from hcl_bench.errors import UserError, summarize_error
from hcl_bench.heads.classifiers import LinearClassifier
from hcl_bench.heads.feature_hooks import FeatureHooks
from hcl_bench.heads.head import OUTPUT, Head
from hcl_bench.heads.tracing import Trace, get_main_tensor, use_eval_mode

ClassifierFactory = Callable[[tuple[int, ...], int, str], nn.Module]  # from shape, classes and kind
MAX_HEAD_WEIGHTS = 250_000_000  # 1 GB, plus 1 GB each for gradient and momentum


class _LogitsTuple(NamedTuple):
    final: Tensor
    hidden: dict[str, Tensor]  # by head name


class Logits(_LogitsTuple):
    """The pair of the backbone's logits and each head's output."""

    features: dict[str, Tensor] = {}  # noqa: RUF012  # each head's input, set by `forward`


class HeadedNetwork(nn.Module):
    """The traced model as `backbone`, with one classifier per head."""

    def __init__(
        self, trace: Trace, heads: Sequence[Head], classifier: ClassifierFactory = LinearClassifier
    ) -> None:
        super().__init__()
        self.backbone = trace.model
        self.training = self.backbone.training
        self.heads, self.feature_hooks = tuple(heads), FeatureHooks(trace, heads)
        names = [OUTPUT, *(head.name for head in heads)]
        if len(set(names)) < len(names):
            raise UserError(f"each head needs a name of its own, but one repeats in {names}")
        self.output_width, self.class_count = trace.get_output_width(), trace.count_classes()
        self.feature_shapes = [trace.get_head_input_shape(head) for head in heads]
        self.output_names = [OUTPUT]  # of the outputs that classify
        self.classifiers = nn.ModuleList()
        for head, shape in zip(heads, self.feature_shapes, strict=True):
            classes = max(head.parents) + 1 if head.parents else self.output_width
            if head.kind != "pooled" and math.prod(shape) * classes > MAX_HEAD_WEIGHTS:
                raise UserError(
                    f"a {head.kind} head on {head.layer} would take "
                    f"{4e-9 * math.prod(shape) * classes:.1f} GB: use heads.kind=pooled"
                )
            module = classifier(shape, classes, head.kind)
            module.register_buffer("parents", torch.tensor(head.parents) if head.parents else None)
            self.classifiers.append(self.move_to_backbone(module))
            if self._is_classifier(module, head, shape, classes):
                self.output_names.append(head.name)
            elif head.parents:
                raise UserError(f"the coarse head {head.name} must return {classes} logits")
        self.method_state: nn.Module | None = None  # only training needs it
        self.register_load_state_dict_pre_hook(_drop_unused_method_state)

        # If the deepest head blocks the gradient from later layers, those layers keep their
        # initial weights, and early stopping monitors that head.
        deepest = max(
            self.feature_hooks.batch_axes, key=lambda name: trace.calls[name][0].end, default=None
        )
        self.frozen_modules = list(_find_frozen_modules(self.backbone))  # stay in eval mode
        self.monitored_output = OUTPUT
        if deepest is not None and self.feature_hooks.get_later_gradient_scale(deepest) == 0:
            self.frozen_modules += trace.list_modules_after(deepest)
            self.monitored_output = self.output_names[-1]

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for name in self.frozen_modules:
            self.backbone.get_submodule(name).eval()
        return self

    def move_to_backbone[T: (nn.Module, Tensor)](self, value: T) -> T:
        """Return `value` on the device and in the dtype of the backbone's parameters."""
        weight = next(self.backbone.parameters(), None)
        return value if weight is None else value.to(weight.device, weight.dtype)

    def _is_classifier(
        self, module: nn.Module, head: Head, shape: tuple[int, ...], classes: int
    ) -> bool:
        try:
            with use_eval_mode(module):
                width = module(self.move_to_backbone(torch.zeros(2, *shape)))[0].numel()
        except (RuntimeError, ValueError) as error:
            raise UserError(
                f"the head on {head.layer} fails on features of shape {shape}: "
                f"{summarize_error(error)}"
            ) from error
        return getattr(module, "is_classifier", True) and width in (classes, max(2, classes))

    def forward(self, *args: Any, **kwargs: Any) -> Logits:
        # The heads run after the backbone, outside any gradient checkpointing in it.
        output, features = self.feature_hooks.extract_features(self.backbone, args, kwargs)
        hidden = {
            head.name: classifier(features[head.name])
            for head, classifier in zip(self.heads, self.classifiers, strict=True)
            if head.name in features
        }
        logits = Logits(get_main_tensor(output), hidden)
        logits.features = features
        return logits

    def forward_to(self, head_name: str, *args: Any, **kwargs: Any) -> Tensor:
        """Return the logits of head `head_name` without computing any later layer."""
        names = [head.name for head in self.heads]
        if head_name not in names:
            raise UserError(f"no head is named {head_name}: choose from {names}")
        _, features = self.feature_hooks.extract_features(
            self.backbone, args, kwargs, stop_at=head_name
        )
        return self.classifiers[names.index(head_name)](features[head_name])

    def parameter_groups(self, lr: float | Tensor, adaptive: bool = False) -> list[dict[str, Any]]:
        """Return optimizer parameter groups: the backbone at `lr`, each head at `lr * lr_scale`.

        The step of an `adaptive` optimizer, such as Adam, does not grow with a head's input norm,
        so the learning rate is also divided by the head's input `scale`. A method's state is
        grouped like a head.
        """
        modules = [*self.classifiers, *([] if self.method_state is None else [self.method_state])]
        scales = [
            getattr(head, "lr_scale", 1.0) / (getattr(head, "scale", 1.0) if adaptive else 1.0)
            for head in modules
        ]
        return [
            {"params": trainable, "lr": lr * scale}
            for module, scale in zip((self.backbone, *modules), (1.0, *scales), strict=True)
            if (trainable := [weight for weight in module.parameters() if weight.requires_grad])
        ]

    def pair_with_labels(self, logits: Logits, labels: Tensor) -> dict[str, tuple[Tensor, Tensor]]:
        """Return (logits, labels) by output name. Labels are (B,) or probabilities (B, classes)."""
        if self.output_width == 1 and labels.shape[1:] != (2,):
            labels = labels.reshape(-1)
            labels = (
                torch.stack([1 - labels, labels], dim=1) if labels.is_floating_point() else labels
            )
        pairs = {OUTPUT: (to_class_logits(logits.final), labels)}
        for head, classifier in zip(self.heads, self.classifiers, strict=True):
            if head.name in logits.hidden and head.name in self.output_names:
                x, y = to_class_logits(logits.hidden[head.name]), labels
                if head.parents:
                    groups = classifier.get_buffer("parents")
                    y = (
                        torch.zeros_like(x).index_add(1, groups, y.to(x))
                        if y.dim() == 2
                        else groups[y]
                    )
                pairs[head.name] = x, y
        return pairs


def _drop_unused_method_state(
    network: HeadedNetwork, weights: dict[str, Tensor], prefix: str, *_: Any
) -> None:
    """Let a network that was built for inference load the weights of a method with state."""
    if network.method_state is None:
        for name in [name for name in weights if name.startswith(f"{prefix}method_state.")]:
            del weights[name]


def _find_frozen_modules(module: nn.Module, prefix: str = "") -> Iterator[str]:
    """Yield the submodules in eval mode of a `module` that is itself in training mode.

    Hugging Face's `from_pretrained` returns models in eval mode, so such a submodule counts only
    if its parameters are frozen too.
    """
    for name, child in module.named_children() if module.training else ():
        if child.training:
            yield from _find_frozen_modules(child, f"{prefix}{name}.")
        elif not (
            hasattr(child, "save_pretrained") and any(p.requires_grad for p in child.parameters())
        ):
            yield prefix + name


def to_class_logits(logits: Tensor) -> Tensor:
    """Return (B, classes) logits in float32 or wider. A single logit z becomes (0, z)."""
    logits = logits.reshape(len(logits), -1).to(torch.promote_types(logits.dtype, torch.float32))
    return pad(logits, (1, 0)) if logits.shape[1] == 1 else logits
