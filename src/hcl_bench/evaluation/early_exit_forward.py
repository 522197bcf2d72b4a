"""A forward pass that stops computing a sample at its first confident head."""

from contextlib import suppress
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from hcl_bench.heads.feature_hooks import FeatureHooks
from hcl_bench.heads.head import FINE
from hcl_bench.heads.network import HeadedNetwork, to_class_logits
from hcl_bench.heads.tracing import get_main_tensor

MIN_BATCH_SIZE = 2  # a model that calls squeeze() fails at batch size 1


def list_exits(network: HeadedNetwork) -> list[str]:
    """Return the names of the heads that predict the fine classes."""
    return [h.name for h in network.heads if h.target == FINE and h.name in network.output_names]


def forward_with_early_exit(
    network: HeadedNetwork, threshold: float, /, *args: Any, **kwargs: Any
) -> Tensor:
    """Return each sample's (B, classes) logits from its first head with confidence >= `threshold`.

    Other samples get the backbone's logits. Inside `nn.Sequential` containers, a sample leaves the
    batch at its exit. In any model, the pass ends as soon as all samples have exited.
    """
    hooks = _EarlyExitHooks(network, threshold)
    # The batch sizes depend on the data, and cuDNN would benchmark its kernels for each one.
    was_benchmarking, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
    try:
        with suppress(_AllSamplesExited):
            output, _ = hooks.extract_features(network.backbone, args, kwargs)
            hooks.record_exits(get_main_tensor(output), is_last=True)
    finally:
        torch.backends.cudnn.benchmark = was_benchmarking
    return hooks.logits


class _AllSamplesExited(Exception):
    """Raised to abort a forward pass whose later layers no sample needs."""


class _EarlyExitHooks(FeatureHooks):
    """The hooks of one forward pass, which run each exit's classifier as its layer returns."""

    logits: Tensor  # (B, classes), for the original batch
    is_pending: Tensor  # (current batch size,)

    def __init__(self, network: HeadedNetwork, threshold: float) -> None:
        vars(self).update(vars(network.feature_hooks))
        self.threshold, exits = threshold, list_exits(network)
        self.classifiers = {
            head.name: classifier
            for head, classifier in zip(network.heads, network.classifiers, strict=True)
            if head.name in exits
        }
        self.sample_indices: Tensor | None = None  # of the current batch in the original one

    def record_exits(self, logits: Tensor, is_last: bool = False) -> None:
        """Store the `logits` of the pending samples, and mark the confident ones as exited."""
        logits = to_class_logits(logits)
        if self.sample_indices is None:
            self.sample_indices = torch.arange(len(logits), device=logits.device)
            self.is_pending = torch.ones_like(self.sample_indices, dtype=torch.bool)
            self.logits = torch.empty_like(logits)
        self.logits[self.sample_indices[self.is_pending]] = logits[self.is_pending]
        self.is_pending &= ~(logits.softmax(dim=1).amax(dim=1) >= self.threshold)
        if is_last or not self.is_pending.any():
            raise _AllSamplesExited

    def _capture_output(self, model: nn.Module, features: dict[str, Tensor], *args: Any) -> Any:  # type: ignore[override]
        *_, layer, _module, _inputs, _kwargs, output = args
        if layer not in self.classifiers:  # the name of a fine head is its layer
            return None
        super()._capture_output(model, features, *args)
        self.record_exits(self.classifiers[layer](features.pop(layer)))
        if not (isinstance(output, Tensor) and self._can_shrink_batch(model, layer)):
            return None
        row_count = max(int(self.is_pending.sum()), MIN_BATCH_SIZE)
        if row_count >= len(output):
            return None
        rows = self.is_pending.argsort(descending=True, stable=True)[:row_count]
        self.sample_indices = self.sample_indices[rows]  # type: ignore[index]
        self.is_pending = self.is_pending[rows]
        return output[rows]

    def _can_shrink_batch(self, model: nn.Module, layer: str) -> bool:
        """Return True if only `nn.Sequential`s enclose `layer`, so that no tensor bypasses it."""
        path = self.hooked_modules[layer].split(".")[:-1]
        containers = accumulate(path, nn.Module.get_submodule, initial=model)
        return self.batch_axes[layer] == 0 and all(
            getattr(container.forward, "__func__", None) is nn.Sequential.forward
            for container in containers
        )
