"""Forward hooks that capture hidden layer outputs, installed for one forward pass at a time."""

import inspect
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from hcl_bench.errors import UserError
from hcl_bench.heads.head import Head
from hcl_bench.heads.tracing import Trace, get_main_tensor, install_hooks


class _StopForward(Exception):
    """Raised to abort a forward pass at the `stop_at` head."""


class FeatureHooks:
    """Captures each head's input: batch axis first, channels first, with padding masked."""

    def __init__(self, trace: Trace, heads: Sequence[Head]) -> None:
        self.heads = tuple(heads)
        self.batch_axes = {head.layer: trace.get_layer(head.layer).batch_axis for head in heads}
        self.hooked_modules = {layer: trace.find_last_module(layer) for layer in self.batch_axes}
        self.argument_names = list(inspect.signature(trace.model.forward).parameters)

    def get_later_gradient_scale(self, layer: str) -> float:
        return min(head.later_gradient_scale for head in self.heads if head.layer == layer)

    def extract_features(
        self, model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], stop_at: str = ""
    ) -> tuple[Any, dict[str, Tensor]]:
        """Return the model's output and the features by head name, omitting skipped layers."""
        features: dict[str, Tensor] = {}
        mask = _find_token_mask({**dict(zip(self.argument_names, args, strict=False)), **kwargs})
        hook = partial(
            self._capture_output, model, features, mask, stop_at, torch.is_grad_enabled()
        )
        with install_hooks(
            model, [(name, partial(hook, layer)) for layer, name in self.hooked_modules.items()]
        ):
            try:
                return model(*args, **kwargs), features
            except _StopForward:
                return None, features

    def _capture_output(
        self,
        model: nn.Module,
        features: dict[str, Tensor],
        mask: Tensor | None,
        stop_at: str,
        is_grad_enabled: bool,
        layer: str,
        _module: nn.Module,
        _args: Sequence[Any],
        kwargs: Mapping[str, Any],
        output: Any,
    ) -> Any:
        if is_grad_enabled and not torch.is_grad_enabled() and not _is_frozen(model, layer):
            raise UserError(
                f"layer {layer} runs without gradients, so its head could not train it: checkpoint "
                "with use_reentrant=False, and freeze with requires_grad_(False)"
            )
        samples = get_main_tensor(output).movedim(self.batch_axes[layer], 0)
        layer_mask = _find_token_mask(kwargs)
        for head in self.heads:
            if head.layer == layer:
                if head.name in features:
                    raise UserError(f"layer {layer} is called twice in one pass")
                scaled = _scale_gradient(samples, head.own_gradient_scale)
                features[head.name] = _apply_layout_and_mask(
                    scaled, head, layer_mask if mask is None else mask
                )
        if stop_at in features:
            raise _StopForward
        if (scale := self.get_later_gradient_scale(layer)) == 1 or not is_grad_enabled:
            return None
        return tree_map_only(Tensor, partial(_scale_gradient, scale=scale), output)


class _ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, scale: float) -> Tensor:
        ctx.scale = scale
        return features.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * ctx.scale, None


def _scale_gradient(features: Tensor, scale: float) -> Tensor:
    """Copy `features`, to protect them from later in-place operations, and scale their gradient."""
    if scale in (0, 1) or not features.requires_grad:
        return (features if scale else features.detach()).clone()
    return _ScaleGradient.apply(features, scale)


def _apply_layout_and_mask(features: Tensor, head: Head, mask: Tensor | None) -> Tensor:
    if head.channels_last:
        return features.permute(0, 3, 1, 2)
    if mask is None or features.dim() != 3 or features.shape[:2] != mask.shape:
        return features
    masked = features.where(mask[..., None], 0)  # (B, tokens, D)
    if head.kind != "pooled":
        return masked
    return masked.sum(dim=1, keepdim=True) / mask.sum(dim=1).clamp(min=1)[:, None, None]


def _find_token_mask(arguments: Mapping[str, Any]) -> Tensor | None:
    """Return a (B, tokens) mask, False at padding, from a Hugging Face or torch mask argument."""
    for name, value in arguments.items():
        if isinstance(value, Tensor) and value.dim() == 2:
            if name == "attention_mask":
                return value != 0
            if name.endswith("padding_mask"):
                return value == 0
    return None


def _is_frozen(model: nn.Module, layer: str) -> bool:
    return {weight.requires_grad for weight in model.get_submodule(layer).parameters()} == {False}
