"""The data and the model that all runs of a study share."""

import os
from dataclasses import dataclass, field
from functools import cached_property
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor, nn

from hcl_bench.data.dataset import Dataset
from hcl_bench.data.preprocessing.encoder import Encoded, Preprocessing, preprocess
from hcl_bench.data.replicates import draw_replicate_rows, gather_inputs, gather_rows
from hcl_bench.errors import UserError, summarize_error
from hcl_bench.execution.task import TrialConfig
from hcl_bench.heads.output_check import validate_logit_output
from hcl_bench.heads.tracing import Trace
from hcl_bench.inputs import Inputs
from hcl_bench.methods.supervised import SupervisedNetwork
from hcl_bench.models.backbone import build_backbone
from hcl_bench.settings.schema import Settings
from hcl_bench.storage.initial_weights import InitialWeights
from hcl_bench.training.generators import RunGenerators
from hcl_bench.training.hardware import Hardware
from hcl_bench.training.splits import Split, Splits, make_split

CPU = torch.device("cpu")


@dataclass
class Workload:
    """Builds networks and device splits on demand, so a study with nothing to train is cheap."""

    settings: Settings
    hardware: Hardware
    dataset: Dataset
    initial_weights: InitialWeights
    # By validation seed and name. Runs keep their splits alive, and `_last_splits` the latest.
    _splits: WeakValueDictionary[tuple[int | None, str], Split] = field(
        default_factory=WeakValueDictionary, init=False
    )
    _last_splits: Splits | None = field(default=None, init=False)

    def build_backbone(self) -> nn.Module:
        """Build a new backbone from torch's default generator, without the initial weights."""
        dataset = self.dataset
        return build_backbone(self.settings.model, dataset.input_shape, len(dataset.class_names))

    def build_network(self, config: TrialConfig, seed: int) -> SupervisedNetwork:
        """Build a network. The backbone is drawn first, so it is the same for every variant."""
        with RunGenerators(CPU, seed).activate():
            trace = Trace(self.build_backbone().cpu(), self.example)
            if self.initial_weights.weights:
                self.initial_weights.load_into(trace.model)
            network = SupervisedNetwork(trace, config.heads, config.method)
        return self.hardware.move_to_device(network)

    def trace_backbone(self, backbone: nn.Module) -> Trace:
        """Trace `backbone`. Raise `UserError` unless it maps the samples to logits."""
        name, dataset, example = self.settings.model.name, self.dataset, self.example
        try:
            trace = Trace(backbone.cpu(), example)
        except Exception as error:
            shape = f" of shape {dataset.input_shape}" if dataset.input_shape else ""
            raise UserError(
                f"model {name} does not fit {dataset.name}'s samples{shape}: "
                f"{summarize_error(error)}"
            ) from error
        validate_logit_output(backbone, example)
        return trace

    @cached_property
    def example(self) -> Inputs:
        """A batch of model inputs on the CPU."""
        if shape := self.dataset.input_shape:
            return torch.zeros(1, *shape)
        train = make_split(self.encoded[1][0], Preprocessing(()), Hardware(CPU))
        return next(train.iterate_batches(1))[0]

    @cached_property
    def encoded(self) -> tuple[Preprocessing, list[Encoded]]:
        """The fitted preprocessing, and the encoded training, validation and test inputs."""
        data_dir = self.dataset.data_dir
        is_read_only = data_dir.exists() and not os.access(data_dir, os.W_OK)
        cache_directory = (self.settings.output_dir if is_read_only else data_dir) / "word2vec"
        return preprocess(self.dataset, cache_directory)

    def get_splits(self, validation_seed: int | None = None) -> Splits:
        """Return the splits on the device. `validation_seed` redraws the validation split."""
        keys = [(validation_seed, name) for name in Splits._fields]
        if not all(key in self._splits for key in keys):
            self._last_splits = None  # frees its memory first
            self._last_splits = self._make_splits(validation_seed)
            self._splits.update(zip(keys, self._last_splits, strict=True))
        self._last_splits = Splits(*(self._splits[key] for key in keys))
        return self._last_splits

    def _make_splits(self, validation_seed: int | None) -> Splits:
        dataset, (preprocessing, inputs) = self.dataset, self.encoded
        labels = [split.labels for split in dataset.splits.values()]
        if validation_seed is not None:
            rows = draw_replicate_rows(dataset, validation_seed)
            inputs = [*gather_inputs(dataset, preprocessing, inputs, rows), inputs[2]]
            labels[:2] = [gather_rows(labels[0], labels[1], split_rows) for split_rows in rows]
        return Splits(
            *(
                make_split(x, preprocessing, self.hardware, y, self.settings.loader_workers)
                for x, y in zip(inputs, labels, strict=True)
            )
        )

    def get_training_digests(self, validation_seed: int | None = None) -> Tensor:
        """Identify the samples that a run trains on, so that no fine-tuning is tested on them."""
        digests = self.dataset.train.digests
        if validation_seed is not None:
            rows, _ = draw_replicate_rows(self.dataset, validation_seed)
            digests = gather_rows(digests, self.dataset.validation.digests, rows)
        return torch.from_numpy(np.union1d(digests, self.initial_weights.trained_on))

    def __getstate__(self) -> dict[str, object]:
        """Encode the data once for all workers, and leave out the tensors on a device."""
        return vars(self) | {"encoded": self.encoded, "_splits": None, "_last_splits": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, _splits=WeakValueDictionary())
