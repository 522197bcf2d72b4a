"""The built-in optimizers, and an adapter with the same interface for a user's optimizer."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hcl_bench.errors import UserError
from hcl_bench.heads.network import HeadedNetwork
from hcl_bench.settings.functions import UserFunction
from hcl_bench.settings.schema import Recipe
from hcl_bench.training.state import OptimizerState

BUFFER_NAMES = {"sgd": ("momentum_buffer",), "adamw": ("exp_avg", "exp_avg_sq")}


class BuiltinOptimizer:
    """Fused SGD or AdamW, whose rates and buffers keep their addresses for a CUDA graph."""

    def __init__(self, network: HeadedNetwork, recipe: Recipe, device: torch.device) -> None:
        self.lr_device, is_adamw = device, recipe.optimizer == "adamw"
        self._groups = network.parameter_groups(torch.ones((), device=device), adaptive=is_adamw)
        self._lr_scales = torch.stack([group["lr"] for group in self._groups])
        self._rates = self._lr_scales.clone()  # each group's lr is a view of one element
        exempt = find_decay_exempt_parameters(network, recipe)
        groups = [
            {"params": parameters, "lr": lr, "weight_decay": weight_decay}
            for group, lr in zip(self._groups, self._rates, strict=True)
            for is_exempt, weight_decay in ((False, recipe.weight_decay), (True, 0.0))
            if (parameters := [p for p in group["params"] if (p in exempt) == is_exempt])
        ]
        self.optimizer: torch.optim.Optimizer
        if is_adamw:
            betas, is_cuda = (recipe.momentum, 0.999), device.type == "cuda"
            self.optimizer = torch.optim.AdamW(groups, betas=betas, capturable=is_cuda, fused=True)
        else:
            self.optimizer = torch.optim.SGD(groups, momentum=recipe.momentum, fused=True)
        # Allocated before the first step, because graph capture and resuming need fixed buffers.
        for parameter in (p for group in groups for p in group["params"]):
            state = self.optimizer.state[parameter]
            for name in BUFFER_NAMES[recipe.optimizer]:
                state[name] = torch.zeros_like(parameter)
            if is_adamw:
                state["step"] = torch.zeros((), device=parameter.device)

    def set_lr(self, lr: Tensor) -> None:
        torch.mul(lr, self._lr_scales, out=self._rates)

    def bind_step(self) -> Callable[[], Any]:
        """Return `optimizer.step` for gradients that are overwritten in place from now on.

        For SGD it skips the Python that collects the tensors, which outlasts a small update.
        """
        optimizer = self.optimizer
        if not (isinstance(optimizer, torch.optim.SGD) and optimizer.defaults["momentum"]):
            return optimizer.step
        option_names = "lr", "weight_decay", "momentum", "dampening", "nesterov", "maximize"
        updates = [
            partial(
                torch._fused_sgd_,
                [parameter.data for parameter in group["params"]],
                [parameter.grad for parameter in group["params"]],
                [optimizer.state[parameter]["momentum_buffer"] for parameter in group["params"]],
                is_first_step=False,
                **{name: group[name] for name in option_names},
            )
            for group in optimizer.param_groups
        ]
        return lambda: [update() for update in updates]

    def get_state(self) -> OptimizerState:
        return [self.optimizer.state[p] for group in self._groups for p in group["params"]]

    def load_state(self, state: OptimizerState) -> None:
        for buffers, stored_buffers in zip(self.get_state(), state, strict=True):
            for name, buffer in buffers.items():
                buffer.copy_(stored_buffers[name])


class UserOptimizer:
    """The result of `create_optimizer(parameter_groups, lr, weight_decay)`.

    There is one group for each parameter, with its `name`. A parameter that the optimizer leaves
    out is frozen. The schedule and a head's `lr_scale` multiply each group's initial rate.
    """

    lr_device = torch.device("cpu")

    def __init__(self, network: HeadedNetwork, recipe: Recipe, create: Callable[..., Any]) -> None:
        exempt = find_decay_exempt_parameters(network, recipe)
        groups = [
            {"params": [parameter], "name": name, "lr": recipe.lr}
            | ({"weight_decay": 0.0} if parameter in exempt else {})
            for name, parameter in network.named_parameters()
            if parameter.requires_grad
        ]
        options = {"lr": recipe.lr, "weight_decay": recipe.weight_decay}
        # By keyword if possible: the third argument of torch's own classes is not weight_decay.
        has_keywords = options.keys() <= inspect.signature(create).parameters.keys()
        optimizer = create(groups, **options) if has_keywords else create(groups, *options.values())
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise UserError(
                f"optimizer={recipe.optimizer} returned a {type(optimizer).__name__}, but must "
                "return a torch.optim.Optimizer"
            )
        self.optimizer = optimizer

        is_adaptive = bool(optimizer.defaults.keys() & {"betas", "eps"})
        head_scales = {
            parameter: group["lr"]
            for group in network.parameter_groups(1.0, is_adaptive)
            for parameter in group["params"]
        }
        self._lr_scales = []
        for group in optimizer.param_groups:
            scales = {head_scales.pop(parameter, 1.0) for parameter in group["params"]}
            scale = scales.pop() if len(scales) == 1 else 1.0
            self._lr_scales.append(scale * float(group["lr"]) / recipe.lr)
        for parameter in head_scales:  # those that are in no group
            parameter.requires_grad_(False)

    def set_lr(self, lr: Tensor) -> None:
        rate = lr.item()
        for group, scale in zip(self.optimizer.param_groups, self._lr_scales, strict=True):
            group["lr"] = rate * scale

    def get_state(self) -> OptimizerState:
        return [self.optimizer.state_dict()]

    def load_state(self, state: OptimizerState) -> None:
        self.optimizer.load_state_dict(*state)


def build_optimizer(
    network: HeadedNetwork, recipe: Recipe, device: torch.device
) -> BuiltinOptimizer | UserOptimizer:
    if isinstance(recipe.optimizer, UserFunction):
        return UserOptimizer(network, recipe, recipe.optimizer.function)
    return BuiltinOptimizer(network, recipe, device)


def find_decay_exempt_parameters(network: HeadedNetwork, recipe: Recipe) -> set[Tensor]:
    """Return the parameters without weight decay: as in timm, vectors and `no_weight_decay()`."""
    if recipe.decay_biases_and_norms:
        return set()
    declared_names: set[str] = getattr(network.backbone, "no_weight_decay", set)()
    return {
        parameter
        for name, parameter in network.named_parameters()
        if parameter.dim() <= 1
        or name.endswith(".bias")
        or name.removeprefix("backbone.") in declared_names
    }
