"""Input formats and checkpoint files of timm and torchvision models."""

import hashlib
import zipfile
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from support import PINNED, build_network, get_run_directory, make_setup, run_tiny_study
from torchvision.models import EfficientNet_B0_Weights

from hcl_bench import load_run
from hcl_bench.cli.config import load_settings
from hcl_bench.errors import UserError
from hcl_bench.storage.initial_weights import load_initial_weights

TIMM = ("model=timm", "model.arch='local-dir:checkpoint'", "variants=[baseline]")
TORCHVISION = ("model=torchvision", "model.arch=efficientnet_b0", "weights=DEFAULT")


def save_timm_checkpoint(arch, **config):
    model = timm.create_model(arch)
    model.pretrained_cfg |= config
    timm.models.save_for_hf(model, "checkpoint", safe_serialization=True)


def load_weights(*overrides):
    return load_initial_weights(load_settings(*overrides))


@pytest.mark.parametrize(
    ("arch", "overrides", "options"),
    [
        ("test_vit", "dataset.image_size=32", {"img_size": 32}),
        ("test_vit", "dataset.image_size=null +model.img_size=32", {"img_size": 32}),
        ("test_vit", "dataset.image_size=32 dataset.channels=1", {"img_size": 32, "in_chans": 1}),
        ("test_resnet", "dataset.image_size=32 +model.in_chans=1", {"in_chans": 1}),
        (
            "test_resnet",
            "dataset.image_size=32 +model.global_pool=catavgmax",
            {"global_pool": "catavgmax"},
        ),
    ],
)
def test_backbone_features_equal_those_of_timm_with_input_options(arch, overrides, options):
    save_timm_checkpoint(arch)
    setup = make_setup(*TIMM, *overrides.split())
    images, _ = next(setup.workload.get_splits().test.iterate_batches(2))
    assert images.shape == (2, options.get("in_chans", 3), 32, 32)
    expected = timm.create_model("local-dir:checkpoint", pretrained=True, num_classes=0, **options)
    torch.testing.assert_close(
        build_network(setup, "baseline").backbone.eval().forward_features(images),
        expected.eval().forward_features(images),
    )


@pytest.mark.slow
def test_run_of_adapted_vit_loads_without_its_checkpoint_weights_and_fine_tunes():
    save_timm_checkpoint("test_vit")
    overrides = (*TIMM, "dataset.image_size=32", "dataset.channels=1")
    (result,) = run_tiny_study(*PINNED, *overrides)
    Path("checkpoint/model.safetensors").unlink()
    setup = make_setup(*overrides, f"weights={get_run_directory(result)}")
    logits = load_run(get_run_directory(result)).logits(setup.workload.dataset.test.inputs)
    assert logits.argmax(1).tolist() == result.get_classes()[1].tolist()


def test_layers_that_the_checkpoint_lacks_do_not_change_the_digest():
    save_timm_checkpoint("test_vit")
    assert len({load_weights(*TIMM, "+model.depth=7").digest for _ in range(2)}) == 1


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_interpolation_follows_the_timm_config(mode):
    save_timm_checkpoint("test_resnet", interpolation=mode)
    assert load_weights(*TIMM).spec.interpolation == mode


@pytest.fixture
def published_file(tmp_path, monkeypatch):
    """A local file, named after its hash, that replaces the download of EfficientNet-B0."""
    torch.save({"weight": torch.ones(100)}, "weights.pth")
    digest = hashlib.sha256(Path("weights.pth").read_bytes()).hexdigest()
    path = Path("weights.pth").rename(tmp_path / f"weights-{digest[:8]}.pth")
    monkeypatch.setattr(EfficientNet_B0_Weights.DEFAULT.value, "url", path.as_uri())
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    return path


def test_interpolation_follows_the_torchvision_weights(published_file):
    assert load_weights(*TORCHVISION).spec.interpolation == "bicubic"


def test_truncated_download_is_not_cached(published_file):
    content = published_file.read_bytes()
    published_file.write_bytes(content[:200])
    with pytest.raises(UserError, match=r"cannot download .*invalid hash"):
        load_weights(*TORCHVISION)
    published_file.write_bytes(content)
    assert list(load_weights(*TORCHVISION).weights) == ["weight"]


@pytest.mark.parametrize("byte_count", [0, 200])
def test_error_names_a_truncated_file_in_the_cache(published_file, byte_count):
    cached_path = Path(torch.hub.get_dir(), "checkpoints", published_file.name)
    cached_path.parent.mkdir(parents=True)
    cached_path.write_bytes(published_file.read_bytes()[:byte_count])
    with pytest.raises(UserError, match=f"delete .*{cached_path.name}"):
        load_weights(*TORCHVISION)


def test_checkpoint_with_numpy_1_values_loads():
    content = {"model": {"weight": torch.ones(2)}, "loss": np.float32(1), "history": np.ones(2)}
    torch.save(content, "numpy2.pt")
    with zipfile.ZipFile("numpy2.pt") as source, zipfile.ZipFile("numpy1.pt", "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b"numpy._core", b"numpy.core"))
    assert b"numpy.core" in Path("numpy1.pt").read_bytes()
    assert load_weights("weights=numpy1.pt").weights["weight"].tolist() == [1, 1]
