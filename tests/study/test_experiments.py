"""The experiment configurations in conf/experiment, on synthetic data."""

import pytest
import torch
from support import (
    PINNED,
    ROOT,
    build_network,
    make_setup,
    run_tiny_study,
    save_image_set,
    save_newsgroups,
    take_steps,
)

from hcl_bench.settings.schema import Recipe
from hcl_bench.training.train_step import TrainStep

EXPERIMENTS = sorted(path.stem for path in (ROOT / "conf/experiment").glob("*.yaml"))
EXPERIMENTS.remove("layer_ablation")  # it has no dataset; test_derived_variants.py runs it


@pytest.mark.parametrize("experiment", EXPERIMENTS)
def test_every_experiment_composes_and_takes_a_step(experiment):
    dataset = experiment.partition("_")[0]
    save_newsgroups() if dataset == "newsgroups" else save_image_set(dataset)
    overrides = ["model.width=8"] if "resnet" in experiment else []
    setup = make_setup(f"+experiment={experiment}", *overrides)
    assert dataset in setup.workload.dataset.name
    assert setup.workload.settings.recipe.augment == experiment.endswith("_aug")
    for variant in setup.variants.values():
        network = build_network(setup, variant.name)
        first_layer = next(network.parameters())
        initial_weights = first_layer.clone()
        recipe = Recipe(batch_size=4, augment=setup.workload.settings.recipe.augment)
        train_step = TrainStep(network, setup.workload.get_splits().train, recipe)
        assert max(take_steps(train_step, [0.01]).values()) < 7
        assert not torch.equal(first_layer, initial_weights)


@pytest.mark.parametrize("variants", ["[baseline,hcl]", "[final_only,simultaneous,hidden_only]"])
def test_newsgroups_trains_from_raw_posts(variants):
    save_newsgroups()
    options = ("dataset=20newsgroups", "model=mlp", "dataset.word2vec.dimensions=32", "epochs=60")
    for result in run_tiny_study(*options, *PINNED, f"variants={variants}"):
        assert result.measured.test_acc[result.get_output_name(coarse=True) or "output"] > 30
        assert (result.record.monitored_output == "output") == (result.variant != "hidden_only")
