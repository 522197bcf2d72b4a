"""One training step for several runs of a small network, whose separate steps are mostly Python.

The runs share their seed, and so their batches. The ordinary network and the ordinary loss are
vectorized over the runs' parameters with `torch.vmap`, and each run keeps its own optimizer.
"""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap

from hcl_bench.inputs import Inputs
from hcl_bench.methods.method import Method
from hcl_bench.training.acceleration.operator_graph import is_traceable, trace_operators
from hcl_bench.training.optimizers import BuiltinOptimizer
from hcl_bench.training.train_step import TrainStep

CLIP_EPSILON = 1e-6  # as in clip_grad_norm_
MIN_TRACED_STEPS = 300  # of a run; tracing takes the time that 100 to 200 steps save

NamedTensors = dict[str, Tensor]


class StackedStep:
    """Advances `steps`, whose recipes may differ in `lr` and `weight_decay`, and whose `methods`
    may differ in their floats. Raises an exception if vmap cannot run the network or the loss.

    An entry of `steps` is None for a run that another process trains or has trained. The row of
    a run that does not train is still computed, so that the others' rounding never depends on it.
    """

    def __init__(self, steps: Sequence[TrainStep | None], methods: Sequence[Method]) -> None:
        self._steps = {row: step for row, step in enumerate(steps) if step}
        self._template = template = next(iter(self._steps.values()))
        if not template.is_stateless:
            raise NotImplementedError("a step with Python state cannot be stacked")
        self._loss, recipe = _LossModule(template), template.recipe
        step_count = recipe.epochs * math.ceil(len(template.data) / recipe.batch_size)
        self._uses_graph = step_count >= MIN_TRACED_STEPS and is_traceable(template.network)
        self._graphs: dict[torch.Size, Callable[..., Any]] = {}  # by the shape of the inputs
        self._row_count = len(steps)
        self._hyperparameters = {
            name: torch.tensor(values)
            for name in type(methods[0]).model_fields
            if len(set(values := [getattr(method, name) for method in methods])) > 1
        }

        # All parameters are views of one (runs, parameters) tensor, in the order of the groups.
        names = {parameter: name for name, parameter in template.network.named_parameters()}
        groups = template.clipping_groups
        parameters = {names[p]: p.detach() for group in groups for p in group}
        group_sizes = [sum(parameter.numel() for parameter in group) for group in groups]
        weights, gradients = (torch.zeros(len(steps), sum(group_sizes)) for _ in range(2))
        self._weights, self._gradients = (_unflatten(x, parameters) for x in (weights, gradients))
        self._group_gradients = gradients.split(group_sizes, dim=1)

    def enqueue_steps(self, batches: Tensor, schedules: dict[int, Tensor]) -> None:
        """Take a step for each batch. `schedules` has the (lr, progress) of each row to train."""
        members = {row: self._steps[row] for row in schedules}
        template, data = self._template, self._template.data
        progress_by_step = next(iter(schedules.values()))[:, 1]
        loss_sums = torch.zeros(self._row_count, len(template.network.output_names))
        with self._share_tensors(members) as (parameters, buffers), warnings.catch_warnings():
            # vmap loops over the runs for an operation without a rule, such as kl_div.
            warnings.filterwarnings("ignore", "There is a performance drop")
            optimizers = [cast(BuiltinOptimizer, step.optimizer) for step in members.values()]
            updates = [
                (optimizer.set_lr, schedules[row][:, 0].unbind(), optimizer.bind_step())
                for row, optimizer in zip(members, optimizers, strict=True)
            ]
            for index, (step, sample_indices) in enumerate(template.iterate_steps(batches)):
                arguments = *data.get_batch(step), sample_indices, progress_by_step[index]
                gradients, cross_entropies = self._compute_gradients(
                    parameters, buffers, self._hyperparameters, *arguments
                )
                self._store_clipped_gradients(gradients)
                loss_sums += cross_entropies
                for set_lr, rates, update_weights in updates:
                    set_lr(rates[index])
                    update_weights()
        for row, member in members.items():
            member.set_loss_sums(loss_sums[row], len(batches))

    def _compute_gradients(self, *tensors: Any) -> tuple[list[Tensor], Tensor]:
        """Return `_differentiate_loss(*tensors)`, from a traced graph if that pays."""
        if not self._uses_graph:
            return self._differentiate_loss(*tensors)
        if (shape := tensors[3].shape) not in self._graphs:
            self._graphs[shape] = trace_operators(self._differentiate_loss, *tensors)
        return self._graphs[shape](*tensors)

    def _differentiate_loss(
        self, parameters: NamedTensors, buffers: NamedTensors, values: NamedTensors, *batch: Any
    ) -> tuple[list[Tensor], Tensor]:
        """Return the gradients of `parameters`, and the cross-entropies, shaped (runs, outputs)."""

        def compute_run_loss(tensors: NamedTensors, run_values: NamedTensors) -> tuple:
            return functional_call(self._loss, tensors, (run_values, *batch))

        tensors = {f"network.{name}": tensor for name, tensor in (parameters | buffers).items()}
        losses, cross_entropies = vmap(compute_run_loss, randomness="same")(tensors, values)
        # This raises for an unused parameter, which an optimizer must skip and not decay.
        gradients = torch.autograd.grad(losses.sum(), list(parameters.values()))
        return list(gradients), cross_entropies.detach()

    def _store_clipped_gradients(self, gradients: list[Tensor]) -> None:
        torch._foreach_copy_(list(self._gradients.values()), gradients)
        if max_norm := self._template.recipe.clip_norm:
            for group in self._group_gradients:
                group.mul_(
                    (max_norm / (group.norm(dim=1, keepdim=True) + CLIP_EPSILON)).clamp(max=1)
                )

    @contextmanager
    def _share_tensors(self, steps: dict[int, TrainStep]) -> Iterator[tuple[NamedTensors, ...]]:
        """Yield the stacked parameters and buffers, with each run's parameters as views of them."""
        weights, gradients = self._weights, self._gradients
        networks = [steps.get(row, steps[min(steps)]).network for row in range(self._row_count)]
        for name, weight in weights.items():
            weight.copy_(torch.stack([n.get_parameter(name).detach() for n in networks]))
        buffers = {
            name: torch.stack([network.get_buffer(name) for network in networks])
            for name, _ in self._template.network.named_buffers()
        }
        members = [
            (row, name, step.network.get_parameter(name))
            for row, step in steps.items()
            for name in weights
        ]
        for row, name, parameter in members:
            parameter.data, parameter.grad = weights[name][row], gradients[name][row]
        try:
            yield {name: w.detach().requires_grad_() for name, w in weights.items()}, buffers
        finally:
            for _, _, parameter in members:  # a checkpoint of a view would hold the whole stack
                parameter.data, parameter.grad = parameter.data.clone(), None
        for row, step in steps.items():
            for name, buffer in step.network.named_buffers():
                buffer.copy_(buffers[name][row])


def _unflatten(rows: Tensor, parameters: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return a view of `rows` for each parameter, with the strides that its optimizer state has."""
    parts = rows.split([parameter.numel() for parameter in parameters.values()], dim=1)
    return {
        name: part.as_strided(
            (len(rows), *p.shape), (rows.stride(0), *torch.empty_like(p).stride())
        )
        for (name, p), part in zip(parameters.items(), parts, strict=True)
    }


class _LossModule(nn.Module):
    """The forward pass and the loss as one module, so that both see the substituted tensors."""

    def __init__(self, step: TrainStep) -> None:
        super().__init__()
        self.network, self.step = step.network, step

    def forward(
        self,
        hyperparameters: dict[str, Tensor],
        inputs: Inputs,
        labels: Tensor,
        sample_indices: Tensor,
        progress: Tensor,
    ) -> tuple[Tensor, Tensor]:
        method = self.network.method
        self.network.method = method.model_copy(update=hyperparameters)
        try:
            return self.step.compute_loss(inputs, labels, sample_indices, progress)
        finally:
            self.network.method = method
