from pathlib import Path

import pytest
import torch
import torchvision
from support import (
    PINNED,
    are_tensors_equal,
    build_network,
    get_run_directory,
    get_run_ids,
    load_stored_weights,
    make_setup,
    run_tiny_study,
)

from hcl_bench.errors import UserError
from hcl_bench.models.lenet5 import LeNet5


def get_initial_backbone_weights(*overrides, variant="hcl"):
    setup = make_setup(*overrides)
    return build_network(setup, variant, seed=5).backbone.state_dict()


@pytest.mark.parametrize("variant", ["baseline", "hcl"])
def test_fine_tuning_starts_every_variant_from_stored_run(variant):
    (result,) = run_tiny_study(*PINNED, "variants=[hcl]")
    initial_weights = get_initial_backbone_weights(
        f"weights={get_run_directory(result)}", variant=variant
    )
    assert are_tensors_equal(
        {f"backbone.{k}": v for k, v in initial_weights.items()}, load_stored_weights(result)
    )


def test_fine_tuning_excludes_pretraining_samples_from_evaluation():
    (result,) = run_tiny_study(*PINNED, "variants=[baseline]", "train_size=900")
    pretraining_images = {
        image.tobytes() for image in make_setup("train_size=900").workload.dataset.train.inputs
    }
    resplit = make_setup("dataset.split_seed=1").workload.dataset
    tuned = make_setup(
        "dataset.split_seed=1", f"weights={get_run_directory(result)}"
    ).workload.dataset
    before, after = ([x.tobytes() for x in d.test.inputs] for d in (resplit, tuned))
    assert after == [image for image in before if image not in pretraining_images] != before
    before, after = ({x.tobytes() for x in d.validation.inputs} for d in (resplit, tuned))
    assert before - pretraining_images < after
    assert not after & (pretraining_images | {x.tobytes() for x in tuned.train.inputs})
    assert (len(after), len(tuned.train)) == (len(before), len(resplit.train))


def test_state_dict_with_other_class_count_loads_all_but_output_layer():
    weights = LeNet5((1, 32, 32), 3).state_dict()
    torch.save({"state_dict": {f"module.{k}": v for k, v in weights.items()}, "epoch": 7}, "w.pt")
    initial_weights = get_initial_backbone_weights("weights=w.pt")
    assert are_tensors_equal(
        {k: v for k, v in weights.items() if "output" not in k}, initial_weights
    )

    before = get_run_ids("weights=w.pt")
    torch.save(LeNet5((1, 32, 32), 3).state_dict(), "w.pt")
    assert get_run_ids("weights=w.pt") != before


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (LeNet5((3, 32, 32), 10).state_dict(), "of another shape: conv1.0.weight"),
        ({"w": torch.zeros(1)}, "missing: conv1.0.weight"),
        ({}, "state_dict"),
        (torch.nn.ReLU(), "state_dict"),
    ],
)
def test_incompatible_weights_are_rejected(content, message):
    torch.save(content, "w.pt")
    with pytest.raises(UserError, match=message):
        make_setup("weights=w.pt")


@pytest.mark.parametrize("arch", ["resnet18", "mnasnet0_5"])
def test_torchvision_weights_load_by_name(arch, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", "torch")  # a prefilled cache replaces the download
    cached = Path(
        "torch/hub/checkpoints", Path(torchvision.models.get_model_weights(arch).DEFAULT.url).name
    )
    cached.parent.mkdir(parents=True)
    torch.save(weights := torchvision.models.get_model(arch).state_dict(), cached)
    initial_weights = get_initial_backbone_weights(
        "model=torchvision", f"model.arch={arch}", "weights=DEFAULT"
    )
    assert are_tensors_equal(dict(list(weights.items())[:-2]), initial_weights)
