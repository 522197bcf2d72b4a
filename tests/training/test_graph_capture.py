"""A CUDA graph cannot capture a step that transfers values between the host and the device."""

import pytest
import torch
from support import PINNED, build_network, get_default_config, make_setup
from torch.utils._python_dispatch import TorchDispatchMode

from hcl_bench.training.train_step import TrainStep

TRANSFERS = {"_local_scalar_dense", "lift_fresh", "nonzero", "masked_select", "bincount", "equal"}
VARIANTS = "baseline hcl hcl_decay dsn auxiliary self_distillation label_smoothing placebo"
VARIANTS += " mutual_distillation contrastive"
HIERARCHICAL = "coarse_to_fine simultaneous hidden_only"


class OperationRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.names.add(operation.overloadpacket.__name__)
        return operation(*args, **kwargs or {})


def test_recorder_detects_host_transfers():
    with OperationRecorder() as recorder:
        torch.tensor([1.0]).item()
    assert recorder.names >= {"_local_scalar_dense", "lift_fresh"}


@pytest.mark.parametrize(
    "recipe", [(), ("optimizer=adamw", "class_weights=balanced", "label_smoothing=0.1")]
)
@pytest.mark.parametrize("variant", f"{VARIANTS} {HIERARCHICAL}".split())
def test_train_step_has_no_host_transfer(variant, recipe):
    setup = make_setup(*PINNED, f"variants=[{variant}]", "augment=true", "batch_size=8", *recipe)
    network, data = build_network(setup, variant).train(), setup.workload.get_splits().train
    train_step = TrainStep(network, data, get_default_config(setup, variant).recipe)
    batch = train_step.sample_batches(seed=[0])[0]
    with OperationRecorder() as recorder:
        train_step._run_step(batch, batch[0], *torch.zeros(2))
    assert "convolution_backward" in recorder.names
    assert not recorder.names & TRANSFERS
