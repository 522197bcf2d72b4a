"""The training loop. It is independent of the method: the network computes its own loss."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from hcl_bench.methods.method import Method
from hcl_bench.methods.supervised import SupervisedNetwork
from hcl_bench.settings.schema import Recipe
from hcl_bench.training.generators import RunGenerators
from hcl_bench.training.history import (
    Epoch,
    count_epochs_without_improvement,
    should_select_last_epoch,
)
from hcl_bench.training.predictions import predict_split
from hcl_bench.training.schedules import compute_epoch_schedule, count_epochs_before_last_drop
from hcl_bench.training.splits import Splits
from hcl_bench.training.stacked_step import StackedStep
from hcl_bench.training.state import Phase, TrainingState
from hcl_bench.training.train_step import TrainStep

MAX_LOSS = 1e4  # above it a run has diverged; guessing among 1,000 classes gives 7


class Trainer:
    """Holds one run and advances it an epoch at a time, continuing from `state`.

    Exhaust `iterate_launches` and then call `finish_epoch`, until `is_finished`. The launches do
    not wait for the device, so a caller can interleave several trainers.
    """

    def __init__(
        self,
        network: SupervisedNetwork,
        data: Splits,
        recipe: Recipe,
        seed: int,
        state: TrainingState | None = None,
    ) -> None:
        self.network, self.data, self.recipe, self.seed = network, data, recipe, seed
        self.state = state or TrainingState()
        self._generators = RunGenerators(data.train.hardware.device, seed)
        self._start_phase(is_closing=bool(self.state.closing.history))

    @property
    def is_finished(self) -> bool:
        is_last_phase = self._is_closing or not self.recipe.closing_epochs
        return self.state.has_diverged or (is_last_phase and self._is_phase_finished)

    def iterate_launches(self) -> Iterator[None]:
        """Launch the next epoch's optimizer steps, and yield after each launch of a graph."""
        batches, schedule = self._prepare_epoch()
        # A graph holds its generator state, so none stays active while other runs launch.
        with nullcontext() if self._step.uses_graph else self._generators.activate():
            yield from self._step.iterate_launches(batches, schedule)

    @staticmethod
    def stack_steps(trainers: "Sequence[Trainer | None]", methods: list[Method]) -> StackedStep:
        return StackedStep([trainer._step if trainer else None for trainer in trainers], methods)

    @staticmethod
    def enqueue_stacked_epoch(step: StackedStep, members: "dict[int, Trainer]") -> None:
        """Take the next epoch's steps for `members`, which are keyed by their row in `step`."""
        schedules = {}
        for row, trainer in members.items():
            batches, schedules[row] = trainer._prepare_epoch()
        # Not a member's generators, whose state would then depend on the other members.
        with RunGenerators(batches.device, *trainer._get_entropy()).activate():
            step.enqueue_steps(batches, schedules)

    def _prepare_epoch(self) -> tuple[Tensor, Tensor]:
        """Seed the generators for the next epoch, and return its batches and its schedule."""
        if self._is_phase_finished:
            self.load_best_weights()
            self._start_phase(is_closing=True)
        epoch, entropy = len(self._phase.history), self._get_entropy()
        self._generators.seed(*entropy)
        batches = self._step.sample_batches(entropy)
        return batches, compute_epoch_schedule(self._step.recipe, epoch, len(batches))

    def _get_entropy(self) -> list[int]:
        return [self.seed, int(self._is_closing), len(self._phase.history)]

    def finish_epoch(self) -> None:
        """Wait for the enqueued epoch, validate it, and update `state`."""
        phase, average = self._phase, self._step.average
        with average.apply() if average else nullcontext():
            self._validate_epoch()
        if not phase.diverged:
            phase.weights = self.network.state_dict()
            phase.optimizer = self._step.get_optimizer_state()
            phase.average_weights = average.weights if average else {}
            attributes = self.network.method.__pydantic_private__ or {}
            phase.method_attributes = {k: v for k, v in attributes.items() if _is_storable(v)}

    def _validate_epoch(self) -> None:
        """Append the epoch to the history, and copy the weights if it is the selected epoch."""
        phase, recipe, hardware = self._phase, self.recipe, self.data.train.hardware
        train_loss = self._step.read_mean_losses()
        with self._generators.activate(), hardware.use_fast_paths():
            validation = predict_split(self.network, self.data.validation, recipe.batch_size)
        val_metric = {} if recipe.metric == "accuracy" else validation.get_scores(recipe.metric)
        phase.history.append(Epoch(train_loss, validation.loss, validation.accuracy, val_metric))

        # The median validation loss detects divergence in the last step and is robust to outliers.
        trained_outputs = {self._monitored_output, *self.network.output_names[1:]}
        phase.diverged = not all(
            losses[name] < MAX_LOSS  # false for NaN
            for losses in (train_loss, validation.median_loss)
            for name in trained_outputs
        )
        if not phase.diverged and should_select_last_epoch(
            phase.history, self._monitored_output, recipe.epoch_tolerance, len(self.data.validation)
        ):
            phase.best_epoch = len(phase.history) - 1
            phase.best_weights = {k: v.clone() for k, v in self.network.state_dict().items()}

    def load_best_weights(self) -> None:
        """Load the weights of the current phase's selected epoch into the network."""
        self.network.load_state_dict(self._phase.best_weights)

    @property
    def _is_phase_finished(self) -> bool:
        history, recipe = self._phase.history, self._step.recipe
        stale_epochs = count_epochs_without_improvement(history, self._monitored_output)
        # A plateau at a higher rate says nothing about the last one, so patience restarts there.
        stale_epochs = min(stale_epochs, len(history) - count_epochs_before_last_drop(recipe))
        return len(history) == recipe.epochs or stale_epochs == recipe.patience

    def _start_phase(self, is_closing: bool) -> None:
        network, state, recipe = self.network.train(), self.state, self.recipe
        self._is_closing = is_closing
        self._phase, self._monitored_output = state.main, network.monitored_output
        if is_closing:
            state.main = Phase(state.main.history, state.main.best_epoch)  # frees its tensors
            network.backbone.eval().requires_grad_(False)
            recipe = replace(recipe, epochs=recipe.closing_epochs)
            self._phase, self._monitored_output = state.closing, network.output_names[-1]
        with self._generators.activate():  # capturing a CUDA graph takes warm-up steps
            self._step = TrainStep(network, self.data.train, recipe)
        if self._phase.history:
            network.load_state_dict(self._phase.weights)
            self._step.load_optimizer_state(self._phase.optimizer)
            if self._step.average:
                self._step.average.load_weights(self._phase.average_weights)
            for name, value in self._phase.method_attributes.items():
                on_device = tree_map_only(Tensor, lambda x: x.to(self._step.device), value)
                setattr(network.method, name, on_device)


def _is_storable(value: Any) -> bool:
    """Return True for numbers, strings and tensors, alone or in built-in containers."""
    plain_types = (bool, int, float, str, type(None), Tensor)
    return type(value) in (*plain_types, list, tuple, dict) and all(
        type(leaf) in plain_types for leaf in tree_leaves(value)
    )
