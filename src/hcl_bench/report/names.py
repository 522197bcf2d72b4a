"""Display names for text, tables and figures. CSV files use the keys instead."""

from hcl_bench.settings.registry import get_builtin_variants

DATASET_NAMES = {
    "digits": "Digits",
    "mnist": "MNIST",
    "fmnist": "Fashion-MNIST",
    "cifar10": "CIFAR-10",
    "cifar100": "CIFAR-100",
    "20newsgroups": "20 Newsgroups",
}
MODEL_NAMES = {
    "lenet5": "LeNet-5",
    "hinton": "Hinton network",
    "resnet18": "ResNet18",
    "mlp": "MLP",
}
METRIC_NAMES = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "macro_f1": "macro-F1",
}
TUNING_NAMES = {
    "per_seed": "a search per seed",
    "grid": "a grid per seed",
    "shared": "one search",
    "without_lr": "lr not tuned",
    "none": "nothing tuned",
}
SETTINGS_QUALIFIER = " at these settings"


def format_qualifier(*tunings: str) -> str:
    """Return the suffix of a verdict on variants with these `tunings`.

    An interval covers the tuning only if every variant had a log-scale search in every seed.
    """
    return "" if set(tunings) == {"per_seed"} else SETTINGS_QUALIFIER


def format_tunings(*tunings: str) -> str:
    return " / ".join(dict.fromkeys(TUNING_NAMES[tuning] for tuning in tunings))


def format_verdict(verdict: str, is_partial: bool, qualifier: str, survives_table: object) -> str:
    """Return a verdict for tables and figures. † marks `survives_table=False`."""
    if is_partial:
        return "waits for seeds"
    if verdict in ("", "unstable"):
        return verdict
    return verdict + qualifier + " †" * (survives_table is False)


def get_dataset_name(key: str) -> str:
    return DATASET_NAMES.get(key, key)


def get_model_name(key: str) -> str:
    return MODEL_NAMES.get(key, key)


def get_variant_name(label: str) -> str:
    """Return the display name of `label`: a variant key, optionally followed by settings."""
    key, space, settings = label.partition(" ")
    return get_builtin_variants().get(key, {}).get("_title_", key) + space + settings


def get_variant_phrase(label: str) -> str:
    """Return the display name of `label` for use inside a sentence."""
    return "the baseline" if label == "baseline" else get_variant_name(label)
