import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import PINNED, get_run_directory, make_setup, run_tiny_study, save_newsgroups

from hcl_bench import load_run
from hcl_bench.data.readers.builtin_images import read_digits
from hcl_bench.errors import UserError
from hcl_bench.inference.onnx_export import export_onnx

STANDALONE_SCRIPT = """
import json, sys, torch
sys.modules["hcl_bench"] = None
metadata = json.load(open("exported/preprocessing.json"))
images = (torch.load("images.pt") - metadata["mean"][0]) / metadata["std"][0]
backbone = torch.export.load("exported/backbone.pt2").module()
torch.save(torch.cat([backbone(images[:1]), backbone(images[1:])]), "logits.pt")
"""


def compute_accuracy(predicted, expected):
    return 100 * np.mean(np.array(predicted) == np.array(expected))


@pytest.mark.parametrize("is_text", [False, True])
@pytest.mark.slow
def test_loaded_run_reproduces_recorded_accuracies(is_text):
    save_newsgroups()
    overrides = ("dataset=20newsgroups", "model=mlp", "dataset.word2vec.dimensions=16") * is_text
    (result,) = run_tiny_study(*PINNED, *overrides, "variants=[simultaneous]", "epochs=15")
    dataset = make_setup(*overrides).workload.dataset
    shutil.rmtree("data")
    model, test, (level,) = load_run(get_run_directory(result)), dataset.test, dataset.levels
    names = [dataset.class_names[label] for label in test.labels]
    groups = [level.groups[level.parents[label]] for label in test.labels]
    assert compute_accuracy(model.predict(test.inputs), names) == pytest.approx(
        result.get_accuracy()
    )
    model.backbone.output.forward = None  # predict_coarse must not run the output layer
    coarse = model.predict_coarse(test.inputs)
    assert compute_accuracy(coarse, groups) == pytest.approx(result.get_accuracy(coarse=True))


def test_arrays_files_and_pil_images_give_equal_logits():
    model = load_run(get_run_directory(run_tiny_study(*PINNED, "variants=[hcl]")[0]))
    raw = read_digits().inputs[:1]  # 8×8, while the model reads 32×32
    image = Image.fromarray(raw[0, :, :, 0])
    image.save("digit.png")
    for inputs in (
        "digit.png",
        [Path("digit.png")],
        image,
        raw[..., 0],
        list(raw),
        raw[0],
        np.array(image),
    ):
        assert torch.equal(model.logits(inputs), model.logits(raw))
    with pytest.raises(UserError, match="no coarse branch for level=None"):
        model.predict_coarse(raw)


def test_single_color_image_is_not_read_as_grayscale_batch():
    model = load_run(
        get_run_directory(run_tiny_study(*PINNED, "variants=[baseline]", "dataset.channels=3")[0])
    )
    image = np.random.default_rng(0).integers(256, size=(40, 50, 3), dtype=np.uint8)
    for inputs in (image, torch.tensor(image).permute(2, 0, 1)):
        assert torch.equal(model.logits(inputs), model.logits(image[None]))


@pytest.mark.slow
def test_exported_backbone_reproduces_logits_without_hcl_bench():
    model = load_run(
        get_run_directory(run_tiny_study(*PINNED, "model=hinton", "variants=[hcl]")[0])
    )
    images = make_setup().workload.dataset.test.inputs[:4]
    model.export("exported")
    torch.save(torch.tensor(images).permute(0, 3, 1, 2).float(), "images.pt")
    subprocess.run([sys.executable, "-c", STANDALONE_SCRIPT], check=True)
    torch.testing.assert_close(torch.load("logits.pt"), model.logits(images))
    assert torch.load("exported/state_dict.pt").keys() == model.backbone.state_dict().keys()


def test_load_run_rejects_search_run_and_other_directory():
    results = run_tiny_study("model=mlp", "variants=[baseline]", "search_scope=shared")
    with pytest.raises(UserError, match="only final runs"):
        load_run(get_run_directory(results[0]))
    with pytest.raises(UserError, match="is not a run"):
        load_run("outputs")


def test_onnx_export_reproduces_logits_at_any_batch_size():
    onnxruntime = pytest.importorskip("onnxruntime")
    onnxruntime.disable_telemetry_events()
    model = load_run(get_run_directory(run_tiny_study(*PINNED, "variants=[hcl]")[0]))
    model.export("exported", onnx=True)
    images = make_setup().workload.dataset.test.inputs[:17]
    (batch,) = model.iterate_batches(images)
    session = onnxruntime.InferenceSession("exported/backbone.onnx")
    (logits,) = session.run(["logits"], {session.get_inputs()[0].name: batch.numpy()})
    np.testing.assert_allclose(logits, model.logits(images), atol=1e-4)


def test_onnx_file_with_other_logits_is_rejected_and_deleted():
    pytest.importorskip("onnxruntime")
    example, path = torch.zeros(2, 4), Path("backbone.onnx")
    shapes = [{0: torch.export.Dim.DYNAMIC}]
    program = torch.export.export(torch.nn.Linear(4, 3).eval(), (example,), dynamic_shapes=shapes)
    with pytest.raises(UserError, match="logits differ from torch's"):
        export_onnx(program, torch.nn.Linear(4, 3), example, path)
    assert not path.exists()
