"""Training of a small MLP on synthetic vectors, without a study."""

from pathlib import Path

import torch
from torch import nn

from hcl_bench.data.preprocessing.encoder import Preprocessing
from hcl_bench.heads.head import Head
from hcl_bench.heads.tracing import Trace
from hcl_bench.methods.supervised import SupervisedNetwork
from hcl_bench.storage import checkpoints
from hcl_bench.training.hardware import Hardware
from hcl_bench.training.splits import DeviceSplit, Splits
from hcl_bench.training.trainer import Trainer

SAMPLE_COUNT = 48
LABELS = torch.arange(SAMPLE_COUNT) % 3
INPUTS = torch.linspace(0, 500, SAMPLE_COUNT * 5).sin().view(-1, 5) + 2 * torch.eye(5)[LABELS]


def make_mlp(num_classes=3):
    return nn.Sequential(
        nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, num_classes)
    )


def make_network(method, model=None):
    torch.manual_seed(0)
    return SupervisedNetwork(Trace(model or make_mlp(), INPUTS), [Head("1")], method)


def make_splits(labels=LABELS):
    split = DeviceSplit(INPUTS, labels, Preprocessing((5,)), Hardware(torch.device("cpu")))
    return Splits(split, split, split)


def train_network(network, recipe, resume_after=None):
    """Return the network with its last weights, resumed from disk after `resume_after` epochs."""
    method = network.method.model_copy(deep=True)
    trainer = Trainer(network, make_splits(), recipe, seed=0)
    while not trainer.is_finished:
        list(trainer.iterate_launches())
        trainer.finish_epoch()
        if len(trainer.state.history) == resume_after:
            checkpoints.save_resume_checkpoint(Path(), checkpoints.ResumeCheckpoint(trainer.state))
            state = checkpoints.load_resume_checkpoint(Path()).state
            trainer = Trainer(make_network(method), make_splits(), recipe, 0, state)
    assert not trainer.state.has_diverged
    return trainer.network
