"""Workarounds for Hydra's argument parser, the help text, and one-line Hydra errors."""

import argparse
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hcl_bench.errors import UserError, format_list
from hcl_bench.settings.default_sources import describe_defaults
from hcl_bench.settings.parsing import iterate_settings, make_unknown_key_error
from hcl_bench.settings.registry import list_config_files

FLAGS_WITH_VALUES = "--config-dir -cd --config-name -cn --config-path -cp --cfg -c --package -p"
USAGE = """\
Does supervising a network's hidden layers make it better?

  python -m hcl_bench.train                                 # baseline against HCL on digits
  python -m hcl_bench.train +experiment=cifar10_resnet budget=quick
  python -m hcl_bench.train -m +experiment=fmnist_lenet5 lr=0.01,0.003 lam=0.1,1
  python -m hcl_bench.train dataset=custom dataset.path=photos model=resnet18

  -m                sweep over comma-separated values, and write one report
  --config-dir DIR  add your own DIR/experiment/*.yaml, DIR/model/*.yaml and so on
  --cfg job         print the composed config, and exit
"""


def move_flags_first(arguments: list[str]) -> list[str]:
    """Reorder `arguments`, because Hydra's parser rejects a flag between two overrides."""
    flags: list[str] = []
    overrides: list[str] = []
    for previous, argument in zip(["", *arguments], arguments, strict=False):
        is_value = previous in FLAGS_WITH_VALUES.split() or (
            previous in ("--info", "-i") and "=" not in argument
        )
        (flags if argument.startswith("-") or is_value else overrides).append(argument)
    return overrides + flags if {"--info", "-i"} & set(flags) else flags + overrides


@contextmanager
def disable_help_check() -> Iterator[None]:
    """Disable the check in Python 3.14's argparse that rejects Hydra's non-string help text."""
    parser: Any = argparse.ArgumentParser
    check, parser._check_help = getattr(parser, "_check_help", None), lambda *_: None
    try:
        yield
    finally:
        parser._check_help = check


def check_config_dir(arguments: list[str]) -> None:
    """Reject files in --config-dir whose content or package Hydra would silently ignore."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config-dir", "-cd", type=Path)
    if directory := parser.parse_known_args(arguments)[0].config_dir:
        user_files = [path.relative_to(directory) for path in sorted(directory.rglob("*.yaml"))]
        builtin_files = list_config_files()
        if shadowed := [directory / path for path in user_files if path in builtin_files]:
            raise UserError(
                f"{format_list(shadowed)}: a built-in config has this name, so rename it"
            )
        for path in (directory / path for path in user_files):
            header, *marker = re.split(r"(?m)^#\s*@package", path.read_text("utf-8-sig", "replace"))
            if marker and any(line.strip()[:1] not in "#" for line in header.splitlines()):
                raise UserError(
                    f"in {path}, the line `# @package` must come first, even before ---"
                )


def format_help() -> str:
    lines = [USAGE, "Groups:"]
    for group in ("dataset", "model", "budget", "launcher", "sweeper", "+experiment"):
        lines.append(f"  {group}: {format_list(_list_choices(group.lstrip('+')))}")
    lines.append("\nSettings:")
    defaults = describe_defaults()
    for key, field in iterate_settings():
        lines.append(f"  {key:<28} {field.metadata['help']} (default: {defaults[key]})")
    return "\n".join(lines)


def translate_hydra_error(error: Exception) -> UserError:
    """Return a one-line version of Hydra's `error`, without its advice to add a typo with `+`."""
    text = str(error)
    if match := re.match(r"Could not override '([^']+)'", text):
        key = match[1]
        if key == "experiment":
            return UserError("experiment needs a plus: +experiment=...")
        if key.startswith("model."):
            return UserError(f"unknown setting {key}: to pass a new argument, write +{key}=...")
        if key.startswith(("grid.", "variant.")):
            return UserError(f"{key} is not in the config yet: to add it, write +{key}=...")
        if key in dict(iterate_settings()):
            return UserError(f"{key} does not apply to this dataset: --help says where it does")
        return make_unknown_key_error(key)
    if match := re.search(r"Could not find '([^']+)/([^'/]+)'", text):
        group, choice = match.groups()
        if group in ("hydra/launcher", "hydra/sweeper"):
            extra = choice.partition("_")[0]
            install = f'pip install ".[{extra}]"'
            if extra == "ray":
                install += " && pip install --no-deps hydra-ray-launcher"
            return UserError(f"this {group.removeprefix('hydra/')} needs an extra: {install}")
        return UserError(
            f"{group} is {choice}, but must be one of {format_list(_list_choices(group))}"
        )
    if match := re.match(r"Ambiguous value for argument '([^']+)'", text):
        return UserError(f"{match[1]} has commas: add -m to sweep, or write a list as [a,b]")
    if "override_grammar" in text or "LexerNoViableAltException" in text:
        return UserError(
            f"cannot parse {getattr(error, 'override', 'an override')}: write key=value, and "
            "quote a value with accents, brackets or commas twice, as in \"key='value'\""
        )
    return UserError(" ".join(text.partition("Config search path")[0].split()))


def _list_choices(group: str) -> list[str]:
    return [path.stem for path in list_config_files() if path.parent.name == group]
