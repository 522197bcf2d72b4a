"""Suggestions of cheaper commands for a study that would take many hours."""

import shlex
from collections.abc import Iterator
from copy import deepcopy
from importlib.resources import files

from omegaconf import DictConfig, OmegaConf, open_dict

from hcl_bench.cli.config import to_settings
from hcl_bench.errors import UserError
from hcl_bench.settings.registry import CONFIG_MODULE
from hcl_bench.study.comparison import Comparison
from hcl_bench.study.setup import Setup

MAX_SUGGESTIONS = 3
SUBSET_SIZE = 10_000
MAX_COST_RATIO = 0.8  # of each suggestion to the previous one


def suggest_cheaper_commands(config: DictConfig, comparison: Comparison, command: str) -> list[str]:
    """Return up to `MAX_SUGGESTIONS` cheaper versions of `command`, by decreasing cost."""
    lines, seconds = [], comparison.cost.seconds
    for overrides, tradeoff in _iterate_reductions(comparison.setup):
        try:
            settings = to_settings(_apply_overrides(config, overrides))
            cost = Comparison(Setup(settings, comparison.setup.workload.hardware)).cost
        except UserError:  # such as a subset that is too small for the classes
            continue
        if cost.seconds < MAX_COST_RATIO * seconds:
            seconds = cost.seconds
            prefixes = ("dry_run=", *(override.partition("=")[0] + "=" for override in overrides))
            arguments = [a for a in shlex.split(command) if not a.startswith(prefixes)]
            lines.append(f"  # {cost.time}: {tradeoff}\n  {shlex.join(arguments + overrides)}")
    return lines[-MAX_SUGGESTIONS:]


def _iterate_reductions(setup: Setup) -> Iterator[tuple[list[str], str]]:
    """Yield cumulative cost-reducing overrides, each with a description of the trade-off."""
    settings = setup.workload.settings
    overrides, tradeoff = ["budget=quick"], "shorter runs"
    if settings.model.arguments.get("width") == 64 and settings.model.name == "resnet18":
        overrides, tradeoff = [*overrides, "model.width=32"], "shorter runs at half the width"
    yield overrides, tradeoff
    if settings.search_scope == "per_seed":
        yield [*overrides, "search_scope=shared"], f"{tradeoff}, and one search for all seeds"
    lr = settings.grid.get("lr", [settings.recipe.lr])[0]
    lam_overrides = [] if "lam" in settings.grid else ["lam=0.3"]
    if settings.protocol == "paper" and "lam_profile" not in settings.grid:
        lam_overrides.append("lam_profile=constant")
    overrides = [*overrides, f"lr={lr}", *lam_overrides, "seeds=[0,1,2]"]
    tradeoff += ", three seeds and no search, so the verdict holds at these settings"
    yield overrides, tradeoff
    if len(setup.workload.dataset.train) > SUBSET_SIZE:
        tradeoff = f"the same on {SUBSET_SIZE:,} training samples"
        yield [*overrides, f"train_size={SUBSET_SIZE}"], tradeoff


def _apply_overrides(config: DictConfig, overrides: list[str]) -> DictConfig:
    budget, *values = overrides
    path = files(CONFIG_MODULE) / "budget" / f"{budget.removeprefix('budget=')}.yaml"
    with open_dict(updated := deepcopy(config)):
        updated.budget = OmegaConf.create(path.read_text("utf-8"))
        updated.merge_with_dotlist(values)
    return updated
