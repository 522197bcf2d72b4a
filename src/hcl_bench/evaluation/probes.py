"""Linear probes: ridge classifiers on the activations of a frozen layer."""

import torch
from torch import Tensor

PENALTIES = (1e-4, 1e-3, 1e-2, 1e-1, 1.0, 10.0, 100.0)  # times the mean squared norm of a sample


def fit_ridge(
    features: Tensor, labels: Tensor, val_features: Tensor, val_labels: Tensor, num_classes: int
) -> tuple[Tensor, Tensor]:
    """Return the weight (D, C) and bias for the penalty with the best validation accuracy.

    `features` is centered in place.
    """
    targets = torch.nn.functional.one_hot(labels, num_classes).float()
    mean, prior = features.mean(dim=0), targets.mean(dim=0)
    features.sub_(mean)
    targets.sub_(prior)
    # Solve the dual problem if there are fewer samples than features, else the primal.
    is_wide = features.shape[1] > len(features)
    gram = features @ features.T if is_wide else features.T @ features
    right_side = targets if is_wide else features.T @ targets
    diagonal = gram.diagonal().clone()
    mean_squared_norm = diagonal.sum() / len(features)

    best_probe, max_correct = (features.new_zeros(features.shape[1], num_classes), prior), -1
    for penalty in PENALTIES:
        gram.diagonal().copy_(diagonal + penalty * mean_squared_norm)
        factor, failed = torch.linalg.cholesky_ex(gram)
        if failed:  # the penalty is too small for float32, or the layer is constant
            continue
        solution = torch.cholesky_solve(right_side, factor)
        # The equivalent `features.T @ solution` is many times slower on a CPU.
        weight = (solution.T @ features).T if is_wide else solution
        bias = prior - mean @ weight
        correct_count = int(((val_features @ weight + bias).argmax(dim=1) == val_labels).sum())
        if correct_count >= max_correct:
            best_probe, max_correct = (weight, bias), correct_count
    return best_probe
