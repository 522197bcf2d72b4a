"""Hydra composition, and conversion of the composed config to `Settings`."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from hydra import compose, initialize_config_module
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf, flag_override, open_dict
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from hcl_bench.errors import UserError, summarize_error
from hcl_bench.settings.functions import UserFunction
from hcl_bench.settings.parsing import parse_settings
from hcl_bench.settings.registry import CONFIG_MODULE
from hcl_bench.settings.schema import Settings

STRING_KEYS = (
    "output_dir data_dir weights dataset.path dataset.label_column model.name study_name".split()
)
NON_STRING_PATTERN = r"[-+\d._e]+|true|false|nan|inf"
OmegaConf.register_new_resolver(
    "expanded", lambda path: str(Path(str(path)).expanduser()), replace=True
)


def load_settings(*overrides: str, methods: Mapping[str, type] | None = None) -> Settings:
    """Return the settings that `python -m hcl_bench.train` would use with `overrides`.

    `methods` maps variant names to `Method` classes, and adds each as a variant.
    """
    with initialize_config_module(CONFIG_MODULE, version_base="1.3"):
        return to_settings(compose("config", quote_paths(overrides)), methods)


def build_python_settings(
    make_model: object, data_name: str, values: Mapping[str, Any]
) -> Settings:
    """Return the settings for a call of `compare`.

    The keys of `values` may be dotted, and `values["variants"]` may contain `Method` classes.
    """
    values = {"budget": "quick", **values}
    overrides = [f"budget={values.pop('budget')}", "model=custom", "dataset=custom"]
    with initialize_config_module(CONFIG_MODULE, version_base="1.3"):
        try:
            config = compose("config", [*overrides, "model._target_=given", "dataset.path=given"])
        except HydraException as error:
            raise UserError(
                f"{overrides[0]} is unknown: use smoke, quick, standard or paper"
            ) from error
    config.dataset.path = f"{data_name.replace('/', ' ')}.data"
    variants = values.pop("variants", list(config.variants))
    methods = {v.__name__: v for v in variants if isinstance(v, type)}
    config.variants = [v.__name__ if isinstance(v, type) else v for v in variants]
    with open_dict(config), flag_override(config, "allow_objects", True):
        for key, value in values.items():
            OmegaConf.update(config, key, _to_config_value(value))
        return to_settings(config, methods, make_model)


def _to_config_value(value: Any) -> Any:
    """Convert `value` to JSON types, except that a callable becomes a `UserFunction`."""
    if isinstance(value, dict):
        return {str(key): _to_config_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_to_config_value, value))
    if callable(value):
        return UserFunction.from_callable(value)
    return json.loads(json.dumps(value, default=_to_json_value))


def _to_json_value(value: Any) -> Any:
    """Convert a path, a range, or a NumPy or torch value to a type that a config can hold."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value) if isinstance(value, range) else str(value)


def quote_paths(overrides: Sequence[str]) -> list[str]:
    """Quote the values of `STRING_KEYS` that Hydra would parse as numbers, like 2024_01_15."""

    def quote_override(override: str) -> str:
        key, _, values = override.partition("=")
        if key.lstrip("+") not in STRING_KEYS or re.search("['\"(\\[]", values):
            return override
        quoted = (
            f"'{v}'" if re.fullmatch(NON_STRING_PATTERN, v, re.I) else v for v in values.split(",")
        )
        return f"{key}={','.join(quoted)}"

    return list(map(quote_override, overrides))


def to_settings(
    config: DictConfig, methods: Mapping[str, type] | None = None, make_model: object = None
) -> Settings:
    """Resolve and validate `config`. `make_model`, if given, replaces `model._target_`."""
    try:
        values: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except MissingMandatoryValue as error:
        raise UserError(f"{error.full_key} needs a value: add {error.full_key}=...") from error
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key}: {summarize_error(error)}") from error
    dataset = values.get("dataset")
    if isinstance(dataset, dict):
        default, hierarchy = dataset.pop("default_hierarchy", None), dataset.get("hierarchy")
        if hierarchy == "default":
            dataset["hierarchy"] = default
        elif isinstance(hierarchy, str):
            dataset["hierarchy"] = _read_hierarchy(Path(hierarchy).expanduser())
    if make_model:
        values["model"]["_target_"] = make_model
    for name, method in (methods or {}).items():
        values["variant"][name] = values["variant"].get(name, {}) | {"_target_": method}
        values["variants"] = list(dict.fromkeys([*values["variants"], name]))
    return parse_settings(values)


class _StringLoader(yaml.BaseLoader):
    """Loads class names such as `no`, `007` and `1.10` as strings, and rejects duplicate keys."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        mapping = super().construct_mapping(node, deep)
        if len(mapping) < len(node.value):
            keys: Sequence[str] = [key.value for key, _ in node.value]
            raise yaml.YAMLError(f"{max(keys, key=keys.count)} is defined twice")
        return mapping


def _read_hierarchy(path: Path) -> Any:
    try:
        hierarchy = yaml.load(path.read_bytes(), _StringLoader)
    except (OSError, yaml.YAMLError) as error:
        reason = " ".join(str(error).split())
        raise UserError(f"dataset.hierarchy: cannot read {path} as YAML: {reason}") from error
    if not hierarchy:
        raise UserError(f"dataset.hierarchy: {path} is empty")
    return hierarchy
