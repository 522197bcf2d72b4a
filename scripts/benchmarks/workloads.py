"""The benchmarks' only calls into hcl_bench's setup, training step and study."""

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from hcl_bench.cli.config import load_settings
from hcl_bench.study.comparison import Comparison
from hcl_bench.study.setup import Setup
from hcl_bench.training.hardware import choose_hardware
from hcl_bench.training.train_step import TrainStep

BATCH_SIZE = 128
TRAIN = ("-m", "hcl_bench.train")  # the interpreter's arguments for the command line


def create_noise_setup(directory, sample_count, *overrides):
    """Return a `Setup` on random images of CIFAR-10's shape, which cost as much as real ones."""
    path = directory / f"noise{sample_count}.npz"
    if not path.exists():
        shape = (sample_count, 32, 32, 3)
        images = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
        np.savez(path, x=images, y=np.arange(sample_count) % 10)
    paths = (f"dataset.path='{path}'", f"output_dir='{directory}'")
    settings = load_settings("dataset=custom", *paths, "lr=0.001", "lam=0.1", *overrides)
    return Setup(settings, choose_hardware(settings))


def run_noise_study(directory, sample_count, *overrides):
    return Comparison(create_noise_setup(directory, sample_count, *overrides)).carry_out()


def create_training_workload(setup, variant, step_count):
    """Return a function that trains `variant` for `step_count` more steps on each call."""
    config = _get_default_config(setup, variant)
    network = setup.workload.build_network(config, seed=0).train()
    train_step = TrainStep(network, setup.workload.get_splits().train, config.recipe)
    schedule = torch.tensor([config.recipe.lr, 0.0]).expand(step_count, 2)

    def run_steps():
        train_step.enqueue_steps(train_step.sample_batches(seed=[0])[:step_count], schedule)
        train_step.read_mean_losses()

    return run_steps


def count_step_flops(setup):
    """Return the FLOPs of one HCL step by the direct formulas, whatever a fast path saves."""
    network = setup.workload.build_network(_get_default_config(setup, "hcl"), seed=0)
    inputs, labels = next(setup.workload.get_splits().train.iterate_batches(BATCH_SIZE))
    with FlopCounterMode(display=False) as counter:
        network.loss(network(inputs), labels).backward()
    return counter.get_total_flops()


def _get_default_config(setup, variant):
    resolved_variant = setup.variants[variant]
    return resolved_variant.get_config(resolved_variant.space.center)
