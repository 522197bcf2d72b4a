"""Resolving each variant's settings against the model and the data."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import get_args

from hcl_bench.code_hashing import CodeHashes, hash_code, hash_normalized_code, import_target
from hcl_bench.data.hierarchy import Level
from hcl_bench.errors import UserError, format_list
from hcl_bench.execution.task import TrialConfig
from hcl_bench.heads.head import FINE, Head
from hcl_bench.heads.placement import Target, assign_targets, resolve_head, select_layers
from hcl_bench.heads.tracing import Trace
from hcl_bench.methods.hcl import HCL
from hcl_bench.methods.hcl_decay import DecayingHCL
from hcl_bench.methods.method import Method
from hcl_bench.search.space import Space, can_be_log_scale
from hcl_bench.settings.constraints import validate_value
from hcl_bench.settings.parsing import (
    AXIS_TYPES,
    COUPLED_AXES,
    RECIPE_SETTINGS,
    make_unknown_key_error,
    validate_recipe_setting,
)
from hcl_bench.settings.points import Grid, Point, Value, freeze_value
from hcl_bench.settings.schema import HeadKind, LamProfile, Recipe, Settings, Variant
from hcl_bench.storage.study_record import Ablation


@dataclass(frozen=True)
class ResolvedVariant:
    """A variant with its method imported, its heads placed and its search axes resolved."""

    name: str
    method: type[Method]
    offered_heads: tuple[Head, ...]  # the heads that the method may choose from
    recipe: Recipe  # the study's recipe
    values: Point  # the values that the variant overrides
    axes: Grid
    log_scale_axes: tuple[str, ...]
    code_hash: str | None = None  # the method's revision, which `Setup` assigns
    is_control: bool = False
    ablation: Ablation | None = None
    sample_flops: int = 0  # of training on one sample, which `Setup` counts

    def __post_init__(self) -> None:
        # A profile axis without an effect would repeat runs and change the study id.
        if len(self.offered_heads) < 2 or self.axes.get("lam_profile") == ("constant",):
            axes = {name: values for name, values in self.axes.items() if name != "lam_profile"}
            object.__setattr__(self, "axes", axes)

    def get_config(self, point: Point) -> TrialConfig:
        """Apply `point`. A method's hyperparameter takes precedence over a recipe setting."""
        values = {**self.values, **point}
        hyperparameters = {
            name: values.pop(name) for name in self.method.model_fields if name in values
        }
        method, offered_heads = self.method(**hyperparameters), self.offered_heads
        if "kind" in values:
            kind = validate_value("kind", values.pop("kind"), HeadKind)
            offered_heads = (
                offered_heads
                if kind == "auto"
                else tuple(replace(h, kind=kind) for h in offered_heads)
            )
        heads = tuple(method.heads(offered_heads))
        changes = {name: validate_recipe_setting(name, value) for name, value in values.items()}
        if not (method.has_closing_phase and heads):
            changes["closing_epochs"] = 0
        return TrialConfig(method, heads, replace(self.recipe, **changes))

    def is_valid(self, point: Point) -> bool:
        try:
            self.get_config(point)
        except UserError:
            return False
        return True

    @property
    def has_search(self) -> bool:
        return any(len(values) > 1 for values in self.axes.values())

    @cached_property
    def space(self) -> Space:
        coupled_axes = tuple(name for name in self.log_scale_axes if name in COUPLED_AXES)
        return Space(self.axes, self.log_scale_axes, coupled_axes, self.is_valid)


def hash_method(method: type[Method]) -> CodeHashes | None:
    """Hash a user-defined method's code and defaults. Return None for a built-in one."""
    if _is_built_in(method):
        return None
    defaults = {name: field.default for name, field in method.model_fields.items()}
    if defaults.get("lam_profile") == "constant":  # stored hashes of HCL's subclasses lack it
        del defaults["lam_profile"]
    definition = [method.__mro__[: method.__mro__.index(Method)], defaults]
    return CodeHashes(hash_normalized_code(definition), hash_code(definition))


def resolve_variants(
    settings: Settings, trace: Trace, hidden_layers: Sequence[str], levels: Sequence[Level]
) -> dict[str, ResolvedVariant]:
    variants, searchable = {}, set(AXIS_TYPES)
    for name in settings.variants:
        variant = settings.variant[name]
        method = _import_method(name, variant)
        searchable |= set(method.model_fields)
        known = [*RECIPE_SETTINGS, "kind", *method.model_fields]
        for key in {*variant.values, *variant.grid, *method.search} - set(known):
            raise make_unknown_key_error(
                f"variant.{name}.{key}", (f"variant.{name}.{k}" for k in known)
            )
        layers = select_layers(variant.layers, settings.heads.layers, hidden_layers)
        offered_heads = _resolve_heads(name, variant, method, trace, layers, levels)
        axes, log_scale_axes = _resolve_axes(
            variant, method, settings, has_heads=bool(offered_heads)
        )
        variants[name] = ResolvedVariant(
            name,
            method,
            offered_heads,
            settings.recipe,
            variant.values,
            axes,
            log_scale_axes,
            is_control=variant.control,
        )
    for key in set(settings.grid) - searchable:
        raise make_unknown_key_error(f"grid.{key}", (f"grid.{name}" for name in searchable))
    return variants


def _import_method(name: str, variant: Variant) -> type[Method]:
    key = f"variant.{name}._target_"
    target = variant._target_
    method = import_target(key, target) if isinstance(target, str) else target
    if not (isinstance(method, type) and issubclass(method, Method)) or method.__abstractmethods__:
        raise UserError(f"{key} is {variant._target_}, but must be a Method that defines loss")
    return method


def _is_built_in(method: type[Method]) -> bool:
    return method.__module__.startswith("hcl_bench.")


def _resolve_axes(
    variant: Variant, method: type[Method], settings: Settings, has_heads: bool
) -> tuple[Grid, tuple[str, ...]]:
    """Return the values of each axis, and the log-scale axes: those without explicit values."""
    recipe_axes = {*RECIPE_SETTINGS, *["kind"] * has_heads}
    start_values = {name: getattr(settings.recipe, name) for name in settings.log_scale_axes}
    axes: dict[str, tuple[Value, ...]] = {k: (v / 2, v, v * 2) for k, v in start_values.items()}
    axes |= {name: freeze_value(list(values)) for name, values in method.search.items()}
    budget_axes = recipe_axes | set(method.search if _is_built_in(method) else ())
    explicit_axes = {
        name: values for name, values in settings.default_grid.items() if name in budget_axes
    }
    explicit_axes |= {
        k: v for k, v in settings.grid.items() if k in recipe_axes or k in method.model_fields
    }
    axes = {
        name: values
        for name, values in (axes | explicit_axes).items()
        if name not in variant.values
    }
    axes = dict(
        sorted((axes | dict(variant.grid)).items(), key=lambda a: a[0] not in RECIPE_SETTINGS)
    )
    lam_values = axes.get("lam", (variant.values.get("lam"),))
    if (
        settings.protocol == "paper"
        and method in (HCL, DecayingHCL)  # another subclass's loss may ignore the profile
        and "lam_profile" not in variant.values
        and not any(isinstance(lam, tuple) for lam in lam_values)
    ):
        axes.setdefault("lam_profile", get_args(LamProfile))
    default_axes = [name for name in axes if name not in explicit_axes and name not in variant.grid]
    return axes, tuple(
        name for name in default_axes if start_values and can_be_log_scale(axes[name])
    )


def _resolve_heads(
    name: str,
    variant: Variant,
    method: type[Method],
    trace: Trace,
    layers: Sequence[str],
    levels: Sequence[Level],
) -> tuple[Head, ...]:
    targets = [
        target
        for target_name in variant.targets
        for target in _resolve_targets(target_name, levels, name)
    ]
    heads = assign_targets(layers, targets, variant.kind)
    try:
        heads = [resolve_head(head, trace) for head in heads]
    except UserError as error:
        key = "branches.layers" if method.has_closing_phase else "heads.layers"
        raise UserError(f"{key} of {name}: {error}") from error
    if method.has_closing_phase:  # it monitors the last head, which must be the deepest
        heads.sort(key=lambda head: trace.calls[head.layer][0].end)
    return tuple(heads)


def _resolve_targets(target_name: str, levels: Sequence[Level], variant: str) -> list[Target]:
    if target_name == FINE:
        return [(FINE, None)]
    if not levels:
        raise UserError(f"variant {variant} needs coarse labels: set dataset.hierarchy")
    matching_levels = [level for level in levels if target_name in (level.name, "coarse")]
    if not matching_levels:
        allowed = format_list([FINE, "coarse", *(level.name for level in levels)])
        raise UserError(f"variant.{variant}.targets has {target_name}, but allows only {allowed}")
    return [(level.name, level.parents) for level in matching_levels]
