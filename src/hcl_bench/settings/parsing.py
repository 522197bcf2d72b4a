"""Conversion of a composed config, as plain dicts and lists, to `Settings`."""

import difflib
from collections.abc import Iterable, Iterator
from dataclasses import Field, fields, is_dataclass, replace
from typing import Annotated, Any

from pydantic import ValidationError

from hcl_bench.errors import UserError, format_list
from hcl_bench.settings.constraints import (
    LossWeights,
    NonEmptyUniqueTuple,
    describe_as,
    get_adapter,
    make_value_error,
    validate_value,
)
from hcl_bench.settings.defaults import BUDGET_KEYS, apply_defaults
from hcl_bench.settings.functions import import_function
from hcl_bench.settings.points import Point, Value, freeze_value
from hcl_bench.settings.registry import HIERARCHICAL, infer_method_target
from hcl_bench.settings.schema import HeadKind, LamProfile, ModelSettings, Recipe, Settings, Variant

# The recipe settings that may differ between variants. Trials are not comparable across metrics.
RECIPE_SETTINGS = {field.name: field.type for field in fields(Recipe) if field.name != "metric"}
AXIS_TYPES = RECIPE_SETTINGS | {"kind": HeadKind, "lam": LossWeights, "lam_profile": LamProfile}
COUPLED_AXES = ("lr", "weight_decay")  # their product matters more than either value
GENERIC_FACTORY_NAMES = ("create_model", "get_model", "from_pretrained")

Group = Annotated[dict, describe_as("a group of settings: see --help")]
Hyperparameter = Annotated[
    Value, describe_as("null, a boolean, a number, a name or a list of them")
]


def parse_settings(config: dict[str, Any]) -> Settings:
    """Apply the budget's and the protocol's defaults to `config`, and validate the result."""
    for group in ("model", "dataset", "budget", "variant", "grid"):
        validate_value(group, config.get(group), Group)
    for key in config["budget"]:
        if key not in BUDGET_KEYS:
            raise make_unknown_key_error(f"budget.{key}", [*BUDGET_KEYS, *config])
    for key in config.keys() & {"recipe", "default_grid"}:  # fields of Settings, but not settings
        raise make_unknown_key_error(key)

    fixed_axes = [name for name in ("lr", "lam", "lam_profile") if config.get(name) is not None]
    grid = _parse_grid(config["grid"], "grid")
    config = apply_defaults({key: value for key, value in config.items() if key != "grid"})
    default_grid = _parse_grid(config.get("grid", {}), "grid")
    is_grid_search = "lr" in {*fixed_axes, *grid, *default_grid}

    model = _parse_model(config["model"])
    recipe_values, config = _partition_settings(Recipe, config)
    recipe = _validate_section(Recipe, {k: import_function(k, v) for k, v in recipe_values.items()})
    derived_fields = {
        "model": model,
        "recipe": recipe,
        "grid": {},
        "default_grid": default_grid if is_grid_search else {},
        "log_scale_axes": () if is_grid_search else config["log_scale_axes"],
        "variant": {},
    }
    settings = _validate_section(Settings, config | derived_fields)
    fixed_values = {"lr": recipe.lr, "lam": settings.lam, "lam_profile": settings.lam_profile}
    settings = replace(settings, grid=grid | {name: (fixed_values[name],) for name in fixed_axes})
    # Variants copy other settings, so they are parsed last: an error names the key that was set.
    for name, definition in config["variant"].items():
        settings.variant[str(name)] = _parse_variant(definition, f"variant.{name}", settings)
    _check_consistency(settings)
    return settings


def validate_recipe_setting(name: str, value: Any) -> Any:
    """Validate and convert `value` for the field `name` of `Recipe`."""
    return validate_value(name, value, RECIPE_SETTINGS[name])


def make_unknown_key_error(key: str, known: Iterable[str] | None = None) -> UserError:
    """Return an error that suggests the closest keys in `known`, by default all settings."""
    matches = difflib.get_close_matches(key, list(known or dict(iterate_settings())), n=3)
    suggestion = f"did you mean {' or '.join(matches)}? " if matches else ""
    return UserError(f"unknown setting {key}: {suggestion}--help lists all settings")


def iterate_settings(section: Any = Settings, prefix: str = "") -> Iterator[tuple[str, Field]]:
    """Yield the dotted key and the dataclass field of every setting in `section`."""
    for field in fields(section):
        if field.metadata:
            yield prefix + field.name + ".SETTING" * (field.name == "grid"), field
        elif is_dataclass(field.type):
            is_flat = field.type is Recipe
            yield from iterate_settings(field.type, "" if is_flat else f"{prefix}{field.name}.")
        elif field.name == "variant":
            yield from iterate_settings(Variant, "variant.NAME.")


def _validate_section[Section](section: type[Section], values: dict, *path: str) -> Section:
    """Validate `values` as the dataclass `section`, whose dotted key has the parts `path`."""
    try:
        return get_adapter(section).validate_python(values, extra="forbid")
    except ValidationError as error:
        raise _translate_validation_error(error, section, values, path) from error


def _translate_validation_error(
    error: ValidationError, annotation: Any, value: Any, path: tuple[str, ...]
) -> UserError:
    """Return a one-line error for the first invalid setting in `value`."""
    for name in error.errors()[0]["loc"]:
        if not is_dataclass(annotation):  # the remaining parts are list indices and union members
            break
        path = (*path, str(name))
        field_types = {field.name: field.type for field in fields(annotation)}
        if name not in field_types:
            return make_unknown_key_error(".".join(path))
        if name not in value:
            return UserError("{0} needs a value: add +{0}=...".format(".".join(path)))
        annotation, value = field_types[name], value[name]
    return make_value_error(
        ".".join(path), value, Group if is_dataclass(annotation) else annotation
    )


def _partition_settings(section: Any, values: dict[str, Any]) -> tuple[dict[str, Any], ...]:
    """Split `values` into the settings of the dataclass `section` and all other keys."""
    names = {field.name for field in fields(section) if field.metadata}
    return (
        {key: value for key, value in values.items() if key in names},
        {key: value for key, value in values.items() if key not in names},
    )


def _parse_model(definition: dict[str, Any]) -> ModelSettings:
    values, arguments = _partition_settings(ModelSettings, definition)
    target = values.get("_target_")
    name = values.get("name") or str(target).rpartition(".")[2]
    is_unnamed = not values.get("name") and (callable(target) or name in GENERIC_FACTORY_NAMES)
    model = _validate_section(ModelSettings, values | {"name": name or "model"}, "model")
    # An empty name is replaced with that of the model once it is built.
    return replace(model, name="" if is_unnamed else model.name, arguments=arguments)


def _parse_grid(axes: Any, key: str) -> dict[str, Any]:
    """Validate a grid. Methods validate their hyperparameters later, since they import torch."""
    grid: dict[str, Any] = {}
    for name, values in validate_value(key, axes, Group).items():
        if name in ("heads", "branches"):  # grid.heads.kind is grid.kind
            grid |= _parse_grid(values, f"{key}.{name}")
        elif isinstance(values, dict) or name == "metric":
            raise UserError(
                f"{key}.{name} cannot be searched, since all variants must share it: sweep it "
                "with -m, and add search_only=true to exclude test data from the selection"
            )
        elif values is not None:
            item_type = AXIS_TYPES.get(name, Hyperparameter)
            annotation = NonEmptyUniqueTuple[item_type]  # type: ignore[valid-type]
            values = validate_value(f"{key}.{name}", values, annotation)
            grid[str(name)] = tuple(import_function(name, value) for value in values)
    return grid


def _parse_variant(definition: Any, key: str, settings: Settings) -> Variant:
    values, overrides = _partition_settings(Variant, validate_value(key, definition, Group))
    grid = _parse_grid(overrides.pop("grid", {}), f"{key}.grid")
    overrides.pop("_title_", None)  # the report reads it from the registry
    if overrides.get("alpha", 0) is None:
        del overrides["alpha"]
    if "_target_" in values:
        values = {"layers": settings.heads.layers, "targets": ["fine"]} | values
    values["_target_"] = infer_method_target(definition)
    if values["_target_"] == HIERARCHICAL:
        defaults = {"alpha": settings.branches.alpha, "l2": settings.branches.l2}
        overrides = {k: v for k, v in defaults.items() if k not in settings.grid} | overrides
    if "kind" in values:  # takes precedence over grid.kind, like the variant's other overrides
        overrides["kind"] = values["kind"]
    variant = _validate_section(Variant, {"kind": settings.heads.kind} | values, key)
    point = Point({str(k): import_function(k, freeze_value(v)) for k, v in overrides.items()})
    return replace(variant, grid=grid, values=point)


def _check_consistency(settings: Settings) -> None:
    """Check the constraints that involve more than one setting."""
    for name in settings.variants:
        if name not in settings.variant:
            raise UserError(f"variants has {name}, but allows only {format_list(settings.variant)}")
    if settings.reference not in (None, *settings.variants):
        raise UserError(
            f"reference is {settings.reference}, but must be among variants: "
            f"{format_list(settings.variants)}"
        )
    if settings.search_scope == "shared" and settings.search_seed in settings.seeds:
        raise UserError(
            f"seeds has {settings.search_seed}, which the search uses: reported runs need other "
            "seeds, so change seeds or search_seed"
        )
    if (settings.dataset.name == "custom") != (settings.dataset.path is not None):
        raise UserError("dataset.path and dataset=custom must be given together")
