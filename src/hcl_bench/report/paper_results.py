"""The accuracies that the two papers report, in percent."""

from hcl_bench.settings.points import Value

# Apicella, Isgrò and Prevete, Table 1: (data set, model, augmented) -> baseline, HCL
TABLE1 = {
    ("mnist", "lenet5", False): (99.0, 99.2),
    ("mnist", "hinton", False): (98.7, 99.4),
    ("fmnist", "lenet5", False): (90.6, 90.8),
    ("fmnist", "hinton", False): (92.1, 92.6),
    ("fmnist", "resnet18", False): (92.3, 93.3),
    ("cifar10", "lenet5", False): (66.2, 71.5),
    ("cifar10", "hinton", False): (81.2, 83.3),
    ("cifar10", "resnet18", False): (86.3, 89.0),
    ("cifar10", "resnet18", True): (94.4, 94.6),
    ("cifar100", "lenet5", False): (34.9, 38.4),
    ("cifar100", "hinton", False): (52.5, 53.3),
    ("cifar100", "resnet18", False): (60.1, 63.6),
    ("cifar100", "resnet18", True): (74.7, 75.4),
}

# Tushar, Table 2, to two decimals: (regime, target, split) -> mean, standard deviation
TABLE2_ROW = ("20newsgroups", "mlp", False)
TABLE2 = {
    ("hidden_only", "hidden", "train"): (85.32, 1.52),
    ("hidden_only", "hidden", "test"): (82.82, 0.42),
    ("final_only", "hidden", "train"): (70.21, 4.09),
    ("final_only", "hidden", "test"): (77.76, 1.60),
    ("simultaneous", "hidden", "train"): (84.05, 1.18),
    ("simultaneous", "hidden", "test"): (83.05, 0.36),
    ("hidden_only", "final", "train"): (5.00, 1.45),
    ("hidden_only", "final", "test"): (5.02, 1.45),
    ("final_only", "final", "train"): (74.33, 2.30),
    ("final_only", "final", "test"): (69.09, 1.33),
    ("simultaneous", "final", "train"): (76.82, 1.79),
    ("simultaneous", "final", "test"): (69.21, 1.18),
}

# The settings that the papers use, by model or data set name.
PAPER_SETTINGS: dict[str, dict[str, Value]] = {
    "lenet5": {"model.activation": "relu", "model.pooling": "max"},
    "hinton": {"model.pooling": ("max", "max", "max"), "model.dropout": False},
    "resnet18": {"model.width": 64},
    "mlp": {"model.widths": (300, 200, 200, 130)},
    **{name: {"dataset.input_shape": (1, 28, 28)} for name in ("mnist", "fmnist")},
    **{name: {"dataset.input_shape": (3, 32, 32)} for name in ("cifar10", "cifar100")},
}


def get_paper_accuracy(row: tuple[str, str, bool] | None, variant: str) -> float | None:
    if row in TABLE1:
        return dict(zip(("baseline", "hcl"), TABLE1[row], strict=True)).get(variant)
    return TABLE2.get((variant, "final", "test"), [None])[0] if row == TABLE2_ROW else None
