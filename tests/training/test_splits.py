import numpy as np
import pytest
import torch
from support import make_setup
from torchvision.transforms import functional

from hcl_bench.training.splits import crop_and_flip, sample_epoch_batches


def test_augmentation_matches_torchvision_pad_crop_and_flip():
    images = torch.randint(256, (40, 6, 9, 3), dtype=torch.uint8)
    _, tops, lefts, flips = sample_epoch_batches(40, 40, augment=True, seed=[0])[0]
    augmented = crop_and_flip(images, tops, lefts, flips)
    for image, actual, top, left, flip in zip(images, augmented, tops, lefts, flips, strict=True):
        expected = functional.crop(functional.pad(image.permute(2, 0, 1), 4), top, left, 6, 9)
        assert torch.equal(
            actual.permute(2, 0, 1), functional.hflip(expected) if flip else expected
        )


def test_augmentation_covers_every_shift_and_flip_and_varies_by_epoch():
    batches = sample_epoch_batches(4096, 4096, augment=True, seed=[0, 0])
    assert len(set(zip(*batches[0, 1:].tolist(), strict=True))) == 9 * 9 * 2
    assert not torch.equal(batches, sample_epoch_batches(4096, 4096, augment=True, seed=[0, 1]))


@pytest.mark.parametrize(("size", "shape"), [(129, (2, 1, 128)), (5, (1, 1, 5))])
def test_full_batches_cover_every_sample(size, shape):
    batches = sample_epoch_batches(size, 128, augment=False, seed=[0])
    assert batches.shape == shape
    assert batches.unique().tolist() == list(range(size))


def test_batches_are_standardized_with_training_statistics():
    setup = make_setup()
    pixels = setup.workload.dataset.train.inputs
    expected = (setup.workload.dataset.test.inputs[[3, 1]] - pixels.mean()) / pixels.std()
    images, labels = setup.workload.get_splits().test.get_batch(torch.tensor([[3, 1]]))
    np.testing.assert_allclose(images.permute(0, 2, 3, 1), expected, atol=1e-5)
    assert labels.tolist() == setup.workload.dataset.test.labels[[3, 1]].tolist()
