"""Access to conf/ without Hydra, including the registry of built-in variants."""

from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

CONFIG_MODULE = "hcl_bench.conf"
BASELINE = "hcl_bench.methods.baseline.Baseline"
HCL = "hcl_bench.methods.hcl.HCL"
HIERARCHICAL = "hcl_bench.methods.hierarchical.Hierarchical"


def list_config_files() -> list[Path]:
    """Return the paths of the built-in config files, relative to conf/."""
    root = Path(str(files(CONFIG_MODULE)))
    return sorted(path.relative_to(root) for path in root.rglob("*.yaml"))


def load_config_file(path: Path) -> dict[str, Any]:
    """Return the file at `path`, relative to conf/, as plain values."""
    return yaml.load(files(CONFIG_MODULE).joinpath(*path.parts).read_bytes(), yaml.CSafeLoader)


@cache
def load_default_config() -> dict[str, Any]:
    """Return conf/config.yaml as plain values, without Hydra's composition."""
    return load_config_file(Path("config.yaml"))


def get_builtin_variants() -> dict[str, dict[str, Any]]:
    return load_default_config()["variant"]


def infer_method_target(definition: dict[str, Any]) -> str | type:
    """Return the `_target_` of a variant definition, inferred from its keys if it has none."""
    if "_target_" in definition:
        return definition["_target_"]
    if not definition.get("targets"):
        return BASELINE
    return HCL if definition.get("alpha") is None else HIERARCHICAL
