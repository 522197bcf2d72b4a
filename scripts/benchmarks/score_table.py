"""A cached table of the scores of every grid point, for many validation splits and seeds."""

from dataclasses import dataclass
from itertools import batched

import numpy as np
import torch
from stacked_mlp import StackedMLP

from hcl_bench.files import atomic_write, compute_digest
from hcl_bench.settings.points import Point

MODEL_CHUNK_SIZE = 128


@dataclass(frozen=True, eq=False)
class Replicate:
    """The runs of all grid points with one seed, on one validation split."""

    rows: dict[Point, int]  # the baseline's points have no `lam`
    validation_accuracy: np.ndarray  # (points,), in percent
    validation_loss: np.ndarray  # (points,)
    is_correct: np.ndarray  # (points, test samples)

    def get_test_scores(self, point):
        return 100.0 * self.is_correct[self.rows[point]]


def load_replicate(setup, points, validation_seed, seed, directory):
    """Return a `Replicate` from the cache in `directory`. Train it first if it is missing."""
    workload, recipe = setup.workload, setup.workload.settings.recipe
    conditions = [workload.dataset.fingerprint, repr(workload.settings.model), repr(recipe), points]
    path = directory / compute_digest(conditions) / f"split{validation_seed}_seed{seed}.npz"
    if not path.exists():
        accuracy, loss, is_correct = train_replicate(setup, points, validation_seed, seed)
        with atomic_write(path) as file:
            np.savez(file, accuracy=accuracy, loss=loss, is_correct=np.packbits(is_correct, axis=1))
    with np.load(path) as arrays:
        is_correct = np.unpackbits(arrays["is_correct"], axis=1, count=len(workload.dataset.test))
        rows = {point: row for row, point in enumerate(points)}
        return Replicate(rows, arrays["accuracy"], arrays["loss"], is_correct)


def train_replicate(setup, points, validation_seed, seed):
    """Return the validation accuracy, validation loss and test correctness of each point."""
    variant, splits = setup.variants["hcl"], setup.workload.get_splits(validation_seed)
    config = variant.get_config(variant.space.center)
    network, chunks = setup.workload.build_network(config, seed), []
    for chunk in batched(points, MODEL_CHUNK_SIZE):
        models = StackedMLP(network, len(chunk))
        models.train(splits.train, config.recipe, chunk, seed)
        loss, is_correct = models.evaluate(splits.validation)
        chunks.append((100 * is_correct.double().mean(1), loss, models.evaluate(splits.test)[1]))
    return [torch.cat(column).numpy() for column in zip(*chunks, strict=True)]
