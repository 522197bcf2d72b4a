"""The default of each setting as `--help` shows it, read from conf/ without Hydra."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import MISSING
from typing import Any

from hcl_bench.settings.parsing import iterate_settings
from hcl_bench.settings.points import format_value, freeze_value
from hcl_bench.settings.registry import list_config_files, load_config_file, load_default_config

# The defaults that code computes, or that conf/ holds only as a placeholder.
COMPUTED_DEFAULTS = {
    "dataset.hierarchy": "from the dataset",
    "protocol": "tuned, or from the budget",
    "reference": "baseline, else final_only",
    "margin": "from the error rate",
    "variant.NAME._target_": "inferred from its keys",
    "variant.NAME.kind": "heads.kind",
    "lr": "searched",
    "weight_decay": "searched",
    "lam": "searched",
    "lam_profile": "constant, or searched under protocol=paper",
    "search_scope": "per_seed, or from the budget",
    "decay_biases_and_norms": "true, or false under adamw",
    "clip_norm": "from the protocol",
    "grid.SETTING": "from the budget",
    "data_dir": "$HCL_DATA_DIR",
}
# The part of a key in conf/ that says when the value applies.
CONDITION_PREFIX = r"^(all|by_\w+\.\w+|recipes\.\w+)\."


def describe_defaults() -> dict[str, str]:
    """Return the default of each setting by dotted key, with the groups that can change it."""
    config = load_default_config()
    defaults = {key: None if f.default is MISSING else f.default for key, f in iterate_settings()}
    defaults |= dict(_flatten_config(config))
    sources: dict[str, dict[str, None]] = defaultdict(dict)
    for source, values in _iterate_sources():
        for key, value in _flatten_config(values):
            key = re.sub(CONDITION_PREFIX, "", key)
            if value not in (None, "???", defaults.get(key)):
                sources[key][f"the {source}"] = None

    descriptions = {}
    for key, _ in iterate_settings():
        parts = [format_value(defaults[key])] if defaults[key] is not None else []
        if sources[key]:
            parts.append(f"from {' or '.join(sources[key])}")
        descriptions[key] = ", or ".join(parts) or "null"
    choices = {k: v for entry in config["defaults"][1:] for k, v in entry.items()}
    group_choices = {
        "dataset.name": choices["dataset"],
        "model.name": choices["model"],
        "budget": choices["budget"],
    }
    return descriptions | group_choices | COMPUTED_DEFAULTS


def _iterate_sources() -> Iterator[tuple[str, dict[str, Any]]]:
    yield "protocol", load_default_config()["recipes"]["tuned"]
    for path in list_config_files():
        if (group := path.parent.name) in ("budget", "dataset", "model"):
            values = load_config_file(path)
            is_global = group == "budget" or group in values
            yield group, values if is_global else {group: values}


def _flatten_config(config: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _flatten_config(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", freeze_value(value)
