"""The optimizer step. It never reads from the device, so a CUDA graph can replay it."""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import clip_grad_norm_

from hcl_bench.console import create_progress_bar
from hcl_bench.errors import UserError
from hcl_bench.inputs import Inputs, call_model
from hcl_bench.methods.supervised import SupervisedNetwork
from hcl_bench.methods.targets import validate_labels
from hcl_bench.settings.schema import Recipe
from hcl_bench.training.acceleration.cuda_graph import StepGraph
from hcl_bench.training.batch_transforms import apply_batch_transforms, build_batch_transforms
from hcl_bench.training.optimizers import BuiltinOptimizer, build_optimizer
from hcl_bench.training.splits import DeviceSplit, Split, sample_epoch_batches
from hcl_bench.training.state import OptimizerState
from hcl_bench.training.weight_average import WeightAverage


class TrainStep:
    """Updates the parameters that require gradients, in the network's current mode."""

    def __init__(self, network: SupervisedNetwork, data: Split, recipe: Recipe) -> None:
        self.network, self.data, self.recipe = network, data, recipe
        self.device = data.hardware.device
        self._zero = torch.zeros((), device=self.device)
        self._loss_sums = torch.zeros(len(network.output_names), device=self.device)
        self._batch_index = self._batch_count = 0

        if network.method_state is None:
            network.initialize_state(len(data))
        self.optimizer = build_optimizer(network, recipe, self.device)
        self.clipping_groups = [group["params"] for group in network.parameter_groups(1.0)]
        self._class_weights = _compute_class_weights(recipe, data.labels, self.device)
        self._transforms = build_batch_transforms(recipe, network.class_count, self.device)
        self.average = WeightAverage(network, recipe.ema_decay) if recipe.ema_decay else None
        self.uses_graph = data.hardware.cuda_graph and self.is_capturable
        self._graph = self._capture_step() if self.uses_graph else None

    @property
    def is_capturable(self) -> bool:
        """False if a step depends on Python code or state, which a CUDA graph would not replay."""
        return isinstance(self.data, DeviceSplit) and self.is_stateless

    @property
    def is_stateless(self) -> bool:
        """True if a step depends only on its batch and on the network's and optimizer's tensors."""
        return (
            isinstance(self.optimizer, BuiltinOptimizer)
            and self.recipe.accumulation_steps == 1
            and not (self._transforms or self.average)
            and self.network.method_state is None
            and not self.network.method.__pydantic_private__
        )

    def sample_batches(self, seed: list[int]) -> Tensor:
        """Return the batch indices of one epoch, on the device."""
        recipe, view_count = self.recipe, self.network.method.view_count
        return sample_epoch_batches(
            len(self.data), recipe.batch_size, recipe.augment, seed, view_count
        ).to(self.device)

    def enqueue_steps(self, batches: Tensor, schedule: Tensor) -> None:
        """Launch a step for each batch, at the (lr, progress) in the same row of `schedule`."""
        for _ in self.iterate_launches(batches, schedule):
            pass

    def iterate_launches(self, batches: Tensor, schedule: Tensor) -> Iterator[None]:
        """Like `enqueue_steps`, but yield after each launch of a graph."""
        self._loss_sums.zero_()
        self._batch_count = len(schedule)
        if self._graph:
            yield from self._graph.iterate_replays(batches, schedule)
            return
        steps = self.iterate_steps(batches)
        steps = create_progress_bar(steps, total=len(batches), unit="step", delay=2)
        rates = schedule[:, 0].to(self.optimizer.lr_device)
        rows = zip(steps, rates, schedule[:, 1].to(self.device), strict=True)
        for index, ((step, sample_indices), lr, progress) in enumerate(rows):
            self._batch_index = index
            self._run_step(step, sample_indices, lr, progress)

    def read_mean_losses(self) -> dict[str, float]:
        """Wait for the enqueued steps, and return each output's mean cross-entropy over them."""
        means = (self._loss_sums / self._batch_count).tolist()
        return dict(zip(self.network.output_names, means, strict=True))

    def set_loss_sums(self, loss_sums: Tensor, batch_count: int) -> None:
        """Record the cross-entropies of steps that a `StackedStep` took for this run."""
        self._loss_sums.copy_(loss_sums)
        self._batch_count = batch_count

    def iterate_steps(self, batches: Tensor) -> Iterator[tuple[Any, Tensor]]:
        """Yield each argument of `data.get_batch`, with the sample index of each of its rows."""
        data, method = self.data, self.network.method
        if isinstance(data, DeviceSplit):
            yield from zip(data.iterate_steps(batches), batches[:, 0], strict=True)
            return
        if method.view_count > 1 and data.samples.read_with_order:
            raise UserError(
                f"{type(method).__name__} has view_count={method.view_count}, so collate_fn must "
                "keep the order of its samples"
            )
        # A collate_fn may reorder a batch, so the indices are loaded in place of the labels.
        for inputs, indices in replace(data, labels=torch.arange(len(data))).iterate_steps(batches):
            yield (inputs, data.labels[indices]), indices.to(self.device)

    def compute_loss(
        self, inputs: Inputs, labels: Tensor, sample_indices: Tensor | None, progress: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return a batch's loss, and each output's detached cross-entropy (0 if it was skipped)."""
        with self.data.hardware.use_fast_paths():
            logits = call_model(self.network, inputs)
        if self.recipe.batch_transform and not self._batch_index:  # once: it synchronizes
            try:
                validate_labels(labels, logits.final)
            except UserError as error:
                raise UserError(f"batch_transform: {error}") from error
        loss, cross_entropies = self.network.compute_loss(
            logits,
            labels,
            progress,
            self.recipe.label_smoothing,
            self._class_weights,
            sample_indices=sample_indices,
            has_views=True,
        )
        names = self.network.output_names
        return loss, torch.stack([cross_entropies.get(n, self._zero).detach() for n in names])

    def get_optimizer_state(self) -> OptimizerState:
        return self.optimizer.get_state()

    def load_optimizer_state(self, state: OptimizerState) -> None:
        self.optimizer.load_state(state)

    def _run_step(self, step: Any, sample_indices: Tensor, lr: Tensor, progress: Tensor) -> None:
        self.optimizer.set_lr(lr)
        inputs, labels = self.data.get_batch(step)
        if self._transforms:
            inputs, labels = self._transform_batch(inputs, labels)
        loss, cross_entropies = self.compute_loss(inputs, labels, sample_indices, progress)
        # The last optimizer step of an epoch may accumulate fewer batches.
        offset = self._batch_index % self.recipe.accumulation_steps
        remaining_batches = max(1, self._batch_count - self._batch_index)
        accumulated_batches = min(self.recipe.accumulation_steps, offset + remaining_batches)
        (loss if accumulated_batches == 1 else loss / accumulated_batches).backward()
        if offset + 1 == accumulated_batches:
            self._update_weights()
        self._loss_sums += cross_entropies

    def _transform_batch(self, inputs: Inputs, labels: Tensor) -> tuple[Inputs, Tensor]:
        seed = [torch.initial_seed(), self._batch_index]  # `Trainer` seeds torch in each epoch
        view_count = self.network.method.view_count
        return apply_batch_transforms(self._transforms, inputs, labels, view_count, seed)

    def _update_weights(self) -> None:
        if self.recipe.clip_norm:
            for parameters in self.clipping_groups:  # so that a head never slows the backbone
                clip_grad_norm_(parameters, self.recipe.clip_norm, foreach=True)
        self.optimizer.optimizer.step()
        self.optimizer.optimizer.zero_grad()
        if self.average:
            self.average.update()

    def _capture_step(self) -> StepGraph:
        network = self.network
        weights, optimizer_state = deepcopy((network.state_dict(), self.get_optimizer_state()))
        layers = list(network.backbone.children()) if self.data.hardware.compile else []
        if layers:  # compiled code is shared by all runs, and would skip a hook inside it
            network.feature_hooks.hooked_modules = {h.layer: h.layer for h in network.heads}
        graph = StepGraph(
            lambda batch, lr, progress: self._run_step(batch, batch[0], lr, progress),
            self.sample_batches(seed=[0])[0],
            layers,
        )
        network.load_state_dict(weights)
        self.load_optimizer_state(optimizer_state)
        return graph


def _compute_class_weights(recipe: Recipe, labels: Tensor, device: torch.device) -> Tensor | None:
    """Resolve `recipe.class_weights`. `balanced` gives every class the same total weight."""
    if recipe.class_weights == "balanced":
        counts = labels.bincount().clamp(min=1).to(device)
        return len(labels) / (len(counts) * counts)
    return torch.tensor(recipe.class_weights, device=device) if recipe.class_weights else None
