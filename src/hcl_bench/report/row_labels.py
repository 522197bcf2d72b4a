"""The settings that label a row or a variant, spelled as command-line overrides."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from hcl_bench.report.paper_results import PAPER_SETTINGS
from hcl_bench.settings.points import format_value, freeze_value
from hcl_bench.settings.schema import Recipe
from hcl_bench.storage.study_record import Conditions, Study

FlatSettings = Mapping[str, Any]

# A protocol supplies the defaults of these settings, so its name in a label stands for them.
PROTOCOL_SETTINGS = (
    *("protocol", "epochs", "search_epochs", "patience", "epoch_tolerance", "schedule", "warm_up"),
    *("warm_up_steps", "decay_after_warm_up", "weight_decay", "clip_norm", "model.init"),
)
OPAQUE_SETTINGS = ("model.hidden_layers", "model.source", "dataset.fingerprint", "source")
# These derive from more informative settings, so they label a row only if nothing else differs.
DERIVED_SETTINGS = ("train_size", "dataset.validation_size", "test_size", *OPAQUE_SETTINGS)
LEADING_SETTINGS = ("protocol", "budget", "metric")
OVERRIDE_NAMES = {"dataset.train_size": "train_size", "dataset.test_size": "test_size"}


def flatten_conditions(conditions: Conditions, variant_settings: Collection[str]) -> dict[str, Any]:
    """Return `conditions` as a flat mapping, keyed by command-line setting name.

    A recipe setting that `conditions` omit has its `Recipe` default, unless it is among
    `variant_settings`: those that a variant searches or overrides.
    """

    def flatten(group: Mapping[str, Any], prefix: str) -> dict[str, Any]:
        flat: dict[str, Any] = {}
        for key, value in group.items():
            if isinstance(value, dict):
                is_inline = key in ("recipe", "arguments")
                flat |= flatten(value, prefix if is_inline else f"{prefix}{key}.")
            else:
                flat[OVERRIDE_NAMES.get(prefix + key, prefix + key)] = value
        return flat

    settings = flatten(asdict(conditions), "")
    for name, default in vars(Recipe()).items():
        if name not in variant_settings:
            settings.setdefault(name, default)
    if settings["search_epochs"] == settings.get("epochs"):
        settings["search_epochs"] = None
    return settings


def find_distinguishing(settings: Sequence[FlatSettings]) -> list[dict[str, str]]:
    """Return "key=value" by key for each of `settings`, using few keys that make all distinct."""
    all_keys = (*LEADING_SETTINGS, *(key for entry in settings for key in entry))
    primary_keys = dict.fromkeys(key for key in all_keys if key not in DERIVED_SETTINGS)
    labels: list[dict[str, str]] = [{} for _ in settings]
    for key in (*primary_keys, *DERIVED_SETTINGS):
        extended = [
            label | {key: _format_setting(key, entry)}
            for label, entry in zip(labels, settings, strict=True)
        ]
        if len(set(map(str, extended))) > len(set(map(str, labels))):
            labels = extended
    return labels


def find_beyond_protocol(settings: Sequence[FlatSettings]) -> list[dict[str, str]]:
    """If the protocols in `settings` differ, return the differences that they do not explain."""
    if len({entry["protocol"] for entry in settings}) == 1:
        return [{} for _ in settings]
    keys = [k for k in settings[0] if k not in PROTOCOL_SETTINGS and all(k in e for e in settings)]
    return find_distinguishing([{key: entry[key] for key in keys} for entry in settings])


def find_unlabeled_differences(
    settings: FlatSettings, family: Sequence[FlatSettings], labeled_keys: Collection[str]
) -> dict[str, str]:
    """Return "key=value" for the other `settings` that vary under one protocol within `family`.

    These include the settings whose defaults follow from a swept one.
    """
    peers = [entry for entry in family if entry["protocol"] == settings["protocol"]]
    return {
        key: _format_setting(key, settings)
        for key in dict.fromkeys(key for entry in peers for key in entry)
        if key not in (*labeled_keys, *OPAQUE_SETTINGS)
        and len({_format_setting(key, entry) for entry in peers}) > 1
    }


def find_paper_deviations(study: Study, settings: FlatSettings) -> dict[str, str]:
    """Return the model and data settings of `study` that differ from its paper's."""
    conditions, counts = study.conditions, study.sample_counts
    paper = PAPER_SETTINGS[conditions.model.name] | PAPER_SETTINGS.get(conditions.dataset.name, {})
    keys = [key for key in settings if key in paper and freeze_value(settings[key]) != paper[key]]
    keys += [f"{split}_size" for split in ("train", "test") if counts and counts.is_subset(split)]
    return {key: _format_setting(key, settings) for key in keys}


def _format_setting(key: str, settings: FlatSettings) -> str:
    if key in settings:
        return f"{key}={format_value(freeze_value(settings[key]))}"
    # Conditions omit the searched settings, and the model arguments that were not passed.
    return f"{key}={'default' if key.startswith(('model.', 'dataset.')) else 'tuned'}"
