"""Tracing a stacked step into a graph of ATen operators, which skips modules, vmap and autograd."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from hcl_bench.methods.supervised import SupervisedNetwork

TRACEABLE_PACKAGES = ("torch.nn.", "hcl_bench.")


def is_traceable(network: SupervisedNetwork) -> bool:
    """Return True if a step runs no user code, whose Python state a graph would not follow."""
    return all(
        type(part).__module__.startswith(TRACEABLE_PACKAGES)
        for part in (network.method, *network.modules())
    ) and not any(map(_has_user_code, network.modules()))


def _has_user_code(module: nn.Module) -> bool:
    hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks
    return any(hooks) or "forward" in vars(module)


def trace_operators(function: Callable[..., Any], *arguments: Any) -> Callable[..., Any]:
    """Return a graph of `function` for tensors shaped like `arguments`, which are not modified."""
    from torch.fx.experimental.proxy_tensor import make_fx  # slow to import

    def call_transposed(*tensors: Any) -> Any:
        with _SamplesLast():
            return function(*tensors)

    with torch.random.fork_rng(devices=[]):
        call_transposed(*deepcopy(arguments))  # fills caches, which then are constants of the graph
        return torch.no_grad()(make_fx(call_transposed)(*deepcopy(arguments)))


class _SamplesLast(TorchFunctionMode):
    """Stores dense outputs as (features, B), so that few classes still fill a vector register."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is functional.linear and args[0].dim() == 2 and not kwargs:
            return _apply_linear(*args)
        if func is functional.cross_entropy and _is_plain_cross_entropy(*args, **kwargs):
            logits, labels = args
            return -logits.mT.log_softmax(0).gather(0, labels[None]).mean()
        return func(*args, **kwargs)


def _apply_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    outputs = weight @ inputs.mT
    return (outputs if bias is None else outputs + bias[:, None]).mT


def _is_plain_cross_entropy(logits: Tensor, labels: Tensor, **options: Any) -> bool:
    is_unweighted = options["weight"] is None and not options["label_smoothing"]
    return is_unweighted and options["reduction"] == "mean" and labels.dim() == 1
