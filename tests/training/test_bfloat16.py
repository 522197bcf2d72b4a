"""bfloat16 on the CPU. Where the hardware lacks it, torch emulates it."""

import pytest
import torch
from support import (
    PINNED,
    compute_first_gradients,
    compute_relative_error,
    get_run_directory,
    make_setup,
    run_tiny_study,
)

from hcl_bench import load_run

SMALL = ("dataset.image_size=16", "batch_size=32")
HINTON = ("model=hinton", "model.dropout=true", *SMALL)
RESNET = ("model=resnet18", "model.width=8", *SMALL)


# Rounding flips the sign of some ReLU inputs, which batch normalization amplifies early on:
# torchvision's ResNet18 under plain autocast deviates from float32 by the same amount.
@pytest.mark.parametrize(("model", "tolerance"), [(HINTON, 0.1), (RESNET, 0.6)])
def test_gradients_approximate_float32(model, tolerance):
    rounded, exact = (
        torch.cat(
            [
                gradient.flatten()
                for gradient in compute_first_gradients(*model, f"precision={precision}")
            ]
        )
        for precision in ("bfloat16", "float32")
    )
    assert rounded.dtype == torch.float32
    assert 1e-4 < compute_relative_error(rounded, exact) < tolerance


@pytest.mark.parametrize("model", [HINTON, RESNET])
def test_full_run_approximates_float32_and_reloads_with_same_accuracy(model):
    # At a typical lr, any rounding difference (even from the thread count) changes a ResNet18 run.
    options = (*PINNED, *model, "variants=[hcl]", "lr=1e-5")
    (rounded,), (exact,) = (
        run_tiny_study(*options, f"precision={p}") for p in ("bfloat16", "float32")
    )
    for quantity in ("train_loss", "val_loss"):
        assert getattr(rounded.record.history[-1], quantity) == pytest.approx(
            getattr(exact.record.history[-1], quantity), rel=5e-3
        )
    for actual, expected in zip(rounded.measured.layers, exact.measured.layers, strict=True):
        assert actual.gdv == pytest.approx(expected.gdv, abs=0.002)

    test = make_setup(*options).workload.dataset.test
    predicted = load_run(get_run_directory(rounded)).logits(test.inputs).argmax(dim=1).numpy()
    assert 100 * (predicted == test.labels).mean() == pytest.approx(rounded.get_accuracy())
