"""Defaults for unset settings: from the budget first, and then from the protocol's recipe."""

import math
from typing import Any

from hcl_bench.settings.constraints import PositiveInt, validate_value
from hcl_bench.settings.schema import ProtocolName

BUDGET_KEYS = ("name", "protocol", "all", "by_protocol", "by_model", "by_dataset")


def apply_defaults(config: dict[str, Any]) -> dict[str, Any]:
    """Return `config` with its null values filled from its `budget` and `recipes` sections."""
    config = dict(config)
    budget, recipes = config.pop("budget"), config.pop("recipes")
    protocol = config.get("protocol") or budget.get("protocol", "tuned")
    optimizer = config["optimizer"]  # a user's function starts from the values for SGD
    is_fine_tuning = config["weights"] or config["model"].get("pretrained")
    defaults = {"budget": budget.get("name"), "protocol": protocol}
    for values in (  # in increasing order of precedence
        recipes[validate_value("protocol", protocol, ProtocolName)],
        recipes["adamw"] if optimizer == "adamw" else {},
        recipes["fine_tuning"]["adamw" if optimizer == "adamw" else "sgd"]
        if is_fine_tuning
        else {},
        budget.get("all", {}),
        budget.get("by_protocol", {}).get(protocol, {}),
        budget.get("by_model", {}).get(str(config["model"].get("name")), {}),
        budget.get("by_dataset", {}).get(str(config["dataset"].get("name")), {}),
    ):
        defaults = _merge_configs(defaults, values)

    # A budget's learning rates are for SGD from scratch.
    if (is_fine_tuning or optimizer != "sgd") and "lr" in defaults.get("grid", {}):
        defaults["grid"] = defaults["grid"] | {"lr": [defaults["lr"] / 2, defaults["lr"]]}
    epochs = defaults.get("epochs") if config.get("epochs") is None else config["epochs"]
    epochs = validate_value("epochs", epochs, PositiveInt)
    defaults["train_size_includes_validation"] = config["train_size"] is None
    if reference_epochs := defaults.pop("weight_decay_epochs", None):
        # A shorter run needs more weight decay.
        weight_decay = defaults["weight_decay"] * math.sqrt(reference_epochs / epochs)
        defaults["weight_decay"] = float(f"{weight_decay:.2g}")
    defaults["log_scale_axes"] = [
        name for name in defaults["log_scale_axes"] if config.get(name) is None
    ]

    merged = _merge_configs(defaults, config, skip_null=True)
    # clip_norm=null disables clipping, so "auto" is the value that selects the default.
    merged["clip_norm"] = (defaults if config["clip_norm"] == "auto" else config).get("clip_norm")
    if merged["schedule"] != "cosine":  # so that it does not affect the run id
        merged["decay_after_warm_up"] = False
    return merged


def _merge_configs(
    base: dict[str, Any], overrides: dict[str, Any], skip_null: bool = False
) -> dict[str, Any]:
    """Merge `overrides` into `base` recursively. With `skip_null`, None keeps the base value."""
    merged = dict(base)
    for key, value in overrides.items():
        if isinstance(value, dict) and isinstance(base.get(key), dict):
            merged[key] = _merge_configs(base[key], value, skip_null)
        elif not (skip_null and value is None and key in base):
            merged[key] = value
    return merged
