"""Pretrained models by name, from directories of tiny random weights."""

from pathlib import Path

import pytest
import timm
import torch
import torchvision
from support import (
    PINNED,
    WORDS,
    build_network,
    get_run_directory,
    get_run_ids,
    make_setup,
    make_tiny_bert,
    run_tiny_study,
)
from transformers import BertTokenizer

from hcl_bench import load_run
from hcl_bench.study.comparison import Comparison
from hcl_bench.study.description import describe_plan


def test_timm_model_uses_pretrained_weights_input_spec_and_fine_tuning_lr():
    model = timm.create_model("test_resnet")
    model.pretrained_cfg |= {"input_size": (3, 48, 48), "mean": (0.1, 0.2, 0.3), "std": (0.5,) * 3}
    timm.models.save_for_hf(model, "own", safe_serialization=True)
    options = (
        "model=timm",
        "model.arch='local-dir:own'",
        "optimizer=adamw",
        "dataset.image_size=null",
    )
    setup = make_setup(*options)
    assert torch.equal(build_network(setup, "hcl").backbone.conv1[0].weight, model.conv1[0].weight)
    inputs, _ = next(setup.workload.get_splits().test.iterate_batches(2))
    assert inputs[0, :, 0, 0].tolist() == pytest.approx([-0.2, -0.4, -0.6])  # a black corner
    assert "inputs: 3 × 48 × 48, standardized as in pretraining" in describe_plan(Comparison(setup))
    assert setup.variants["hcl"].axes["lr"] == (1e-4, 2e-4)

    (result,) = run_tiny_study(*options, *PINNED, "lr=1e-3", "variants=[hcl]")
    predicted = (
        load_run(get_run_directory(result))
        .logits(setup.workload.dataset.test.inputs)
        .argmax(1)
        .numpy()
    )
    assert (predicted == result.get_classes()[1]).mean() > 0.9


def test_generic_factory_is_named_after_its_architecture():
    options = ("model=custom", "model._target_=timm.create_model", "+model.model_name=test_resnet")
    assert make_setup(*options, "dataset.channels=3").workload.settings.model.name == "test_resnet"


def test_huggingface_model_trains_on_text_csv():
    (model := make_tiny_bert()).bert.save_pretrained("own")
    BertTokenizer({word: n for n, word in enumerate(WORDS)}).save_pretrained("own")
    lines = [
        f"{'good bad'.split()[n % 2]} {'very ' * (n % 7)}film {n},{'+-'[n % 2]}" for n in range(120)
    ]
    Path("posts.csv").write_text("\n".join(["text,mood", *lines]))
    options = ("model=huggingface", "model.arch=own", "dataset=custom", "dataset.path=posts.csv")
    options += ("dataset.label_column=mood", "variants=[hcl]", "lr=3e-3", "epochs=12")
    initial_weight = build_network(make_setup(*options), "hcl").backbone.bert.pooler.dense.weight
    assert torch.equal(initial_weight, model.bert.pooler.dense.weight)
    (result,) = run_tiny_study(*PINNED, *options)
    assert load_run(get_run_directory(result)).predict(["bad film", "good very very film"]) == [
        "-",
        "+",
    ]
    assert get_run_ids(*options) != get_run_ids(*options, "dataset.max_tokens=4")


@pytest.mark.parametrize("arch", ["googlenet", "densenet121"])
def test_torchvision_checkpoint_reproduces_torchvision_outputs(arch):
    options = {"init_weights": False, "transform_input": True} if arch == "googlenet" else {}
    model = torchvision.models.get_model(arch, num_classes=10, **options).eval()
    stored = model.state_dict()
    if arch == "densenet121":
        stored = {
            k.replace(".norm1.", ".norm.1.").replace(".conv2.", ".conv.2."): v
            for k, v in stored.items()
        }
    torch.save(stored, "file.pth")
    setup = make_setup(
        "model=torchvision",
        f"model.arch={arch}",
        "weights=file.pth",
        "dataset.image_size=null",
        "variants=[baseline]",
    )
    images = torch.randn(2, 3, 64, 64)
    torch.testing.assert_close(
        build_network(setup, "baseline").backbone.eval()(images), model(images)
    )
    assert setup.workload.dataset.input_shape == (3, 224, 224)
