"""Redrawing the validation split for each replicate of a study."""

import numpy as np

from hcl_bench.data.dataset import Dataset
from hcl_bench.data.preprocessing.encoder import Encoded, Preprocessing
from hcl_bench.data.samples import SPLITS
from hcl_bench.data.splitting import gather_rows, hold_out


def draw_replicate_rows(dataset: Dataset, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return sorted training and validation rows of the two splits' concatenation.

    The new validation split is stratified, and has as many groups as the original one.
    """
    strata, groups = dataset.get_pool_strata()
    fraction = len(np.unique(dataset.validation.groups)) / len(np.unique(groups))
    entropy = np.random.SeedSequence([dataset.settings.split_seed, seed]).generate_state(1)
    return hold_out(np.arange(len(groups)), strata, groups, fraction, int(entropy[0]))


def gather_inputs(
    dataset: Dataset,
    preprocessing: Preprocessing,
    encoded: list[Encoded],
    rows: tuple[np.ndarray, np.ndarray],
) -> list[Encoded]:
    """Return a replicate's encoded training and validation inputs, from those of `dataset`."""
    if dataset.is_text and not dataset.uses_word2vec:  # tokenized on demand
        texts = (gather_rows(dataset.train.inputs, dataset.validation.inputs, r) for r in rows)
        return [preprocessing.encode_texts(split_texts.tolist()) for split_texts in texts]
    train, validation = encoded[:2]
    return [gather_rows(train, validation, *part) for part in zip(rows, SPLITS, strict=False)]
