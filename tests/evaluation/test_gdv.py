import math
from itertools import combinations

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist, pdist

from hcl_bench import gdv
from hcl_bench.errors import UserError
from hcl_bench.evaluation.gdv import compute_class_distances


def compute_reference_gdv(features, labels):
    features = np.asarray(features, dtype=np.float64)
    deviation = features.std(axis=0)
    scaled = (features - features.mean(axis=0)) / np.where(deviation > 0, 2 * deviation, 1)
    classes = [scaled[labels == label] for label in np.unique(labels)]
    intra = np.mean([pdist(members).mean() for members in classes])
    inter = np.mean([cdist(a, b).mean() for a, b in combinations(classes, 2)])
    return (intra - inter) / math.sqrt(features.shape[1])


def make_clusters(seed, count=None, dimensions=None):
    random = np.random.default_rng(seed)
    count, dimensions = count or random.integers(12, 700), dimensions or random.integers(1, 30)
    labels = np.concatenate([[0, 0, 1, 1, 2, 2], random.choice(3, count - 6, p=[0.7, 0.2, 0.1])])
    centers = random.normal(size=(3, dimensions))
    return random.normal(size=(count, dimensions)) + centers[labels], labels


def make_gaussians(spread):
    points = np.random.RandomState(978820).standard_normal((1000, 2)) * spread
    return np.concatenate([points, points + 1]), np.repeat([0, 1], 1000)


@pytest.mark.parametrize(
    ("features", "labels", "expected"),
    [
        ([0, 1, 4, 5], [0, 0, 1, 1], -3 / math.sqrt(17)),
        (np.eye(2).repeat(3, axis=0), np.arange(2).repeat(3), -1),
        (np.eye(10).repeat(3, axis=0), np.arange(10).repeat(3), -math.sqrt(10 / 18)),
        ([0] * 90 + [1] * 10, ["a"] * 90 + ["b"] * 10, -5 / 3),
        ([[0, 0], [1, 1], [0, 1], [1, 0]], [0, 0, 1, 1], 1 - math.sqrt(2) / 2),
        (*make_gaussians(0.2), -0.7225264446),
        (*make_gaussians(1), -0.1383763565),
    ],
)
def test_gdv_matches_known_values(features, labels, expected):
    assert gdv(features, labels) == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize("seed", range(8))
def test_gdv_matches_reference_under_invariant_transforms(seed):
    features, labels = make_clusters(seed)
    random, width = np.random.default_rng(seed), features.shape[1]
    expected = pytest.approx(compute_reference_gdv(features, labels), abs=1e-7)
    order = random.permutation(len(labels))
    assert gdv(features, labels) == expected
    assert gdv(features[order], labels[order]) == expected
    assert gdv(features[:, ::-1], 7 - 3 * labels) == expected
    assert gdv(features * random.uniform(-9, 9, width) + 1e6, labels) == expected
    assert gdv(np.tile(features, 2), labels) == expected
    assert gdv(np.hstack([features, np.full_like(features, 0.1)]), labels) * 2**0.5 == expected


@pytest.mark.parametrize("noise", [1, 1e-3, 0])
def test_gdv_of_large_inputs_matches_float64_with_collapsed_classes(noise):
    features, labels = make_clusters(0, count=700, dimensions=1100)
    features = (features * noise + np.random.default_rng(1).random((3, 1100))[labels]).astype("f4")
    assert gdv(features, labels) == pytest.approx(compute_reference_gdv(features, labels), abs=1e-6)


def test_gdv_accepts_feature_maps_without_modifying_them():
    maps, labels = torch.randn(20, 2, 3, 3, dtype=torch.float64), torch.arange(20) % 2
    expected, before = compute_reference_gdv(maps.flatten(1), labels.numpy()), maps.clone()
    assert gdv(maps.requires_grad_(), labels) == pytest.approx(expected)
    assert gdv(maps.bfloat16(), labels) == pytest.approx(expected, abs=1e-3)
    assert torch.equal(maps, before)


def test_class_distances_give_coarse_gdv_and_constant_fraction():
    features, labels = make_clusters(3, dimensions=3)
    features = np.hstack([features, np.zeros((len(labels), 1))])
    distances = compute_class_distances(torch.tensor(features), torch.tensor(labels), 3)
    assert distances.merge_classes([0, 1, 1]).compute_gdv() == pytest.approx(
        compute_reference_gdv(features, labels > 0)
    )
    assert distances.constant_fraction == 0.25


@pytest.mark.parametrize(
    ("features", "labels", "message"),
    [
        ([1, 2, 3], [0, 0, 0], "two classes"),
        ([1, 2, 3], [0, 0, 5], "got one of class 5"),
        ([1, 2, 3], [0, 1], "for 2 labels"),
        ([1, 2, 3, np.nan], [0, 0, 1, 1], "NaN"),
    ],
)
def test_gdv_rejects_invalid_input(features, labels, message):
    with pytest.raises(UserError, match=message):
        gdv(features, labels)
