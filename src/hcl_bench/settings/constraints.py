"""Constrained pydantic types for settings and API arguments, with one-line error messages.

An error message describes the allowed values from the JSON schema of the type. `describe_as`
replaces that description.
"""

import json
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    TypeAdapter,
    ValidationError,
    WithJsonSchema,
)

from hcl_bench.errors import UserError
from hcl_bench.settings.points import format_value

TYPE_DESCRIPTIONS = {
    "null": "null",
    "boolean": "true or false",
    "integer": "an integer",
    "number": "a number",
    "string": "a string",
    "object": "a mapping",
}
BOUND_DESCRIPTIONS = {
    "minimum": "of at least",
    "exclusiveMinimum": "above",
    "maximum": "at most",
    "exclusiveMaximum": "below",
}

get_adapter: Callable[[Any], TypeAdapter] = cache(TypeAdapter)


def describe_as(description: str) -> WithJsonSchema:
    """Return `Annotated` metadata that makes errors say "must be `description`"."""
    return WithJsonSchema({"title": description})


def _check_unique(items: tuple) -> tuple:
    if len(set(items)) < len(items):
        raise ValueError("duplicate items")
    return items


def _expand_path(value: Any) -> Path:
    if not (isinstance(value, str) and value):
        raise ValueError("not a path")
    return Path(value).expanduser().absolute()


# Validation converts an int to a float, so that lam=1 and lam=1.0 give the same run id.
FiniteFloat = Annotated[float, Field(strict=True, allow_inf_nan=False)]
PositiveFloat = Annotated[FiniteFloat, Field(gt=0)]
NonNegativeFloat = Annotated[FiniteFloat, Field(ge=0)]
UnitInterval = Annotated[FiniteFloat, Field(ge=0, le=1)]
OpenUnitInterval = Annotated[FiniteFloat, Field(gt=0, lt=1)]
HalfOpenUnitInterval = Annotated[FiniteFloat, Field(ge=0, lt=1)]
PositiveInt = Annotated[int, Field(strict=True, ge=1)]
NonNegativeInt = Annotated[int, Field(strict=True, ge=0)]
LossWeights = NonNegativeFloat | Annotated[tuple[NonNegativeFloat, ...], Field(min_length=1)]

Name = Annotated[
    str,
    Field(strict=True, min_length=1),
    # Layers of an nn.Sequential, classes and directories may be named by an integer.
    BeforeValidator(lambda value: str(value) if type(value) is int else value),
    describe_as("a name"),
]
AbsolutePath = Annotated[
    Path, BeforeValidator(_expand_path), describe_as("a path, quoted if it looks like a number")
]

Item = TypeVar("Item")
_UNIQUE_ITEMS = Field(json_schema_extra={"uniqueItems": True})
UniqueTuple = Annotated[tuple[Item, ...], AfterValidator(_check_unique), _UNIQUE_ITEMS]
NonEmptyUniqueTuple = Annotated[
    tuple[Item, ...], Field(min_length=1), AfterValidator(_check_unique), _UNIQUE_ITEMS
]


def validate_value(key: str, value: Any, annotation: Any) -> Any:
    """Return `value` converted to `annotation`, or raise a `UserError` that names `key`."""
    try:
        return get_adapter(annotation).validate_python(value)
    except ValidationError as error:
        raise make_value_error(key, value, annotation) from error


def make_value_error(key: str, value: Any, annotation: Any) -> UserError:
    """Return the error for a `value` of `key` that does not match `annotation`."""
    actual = json.dumps(value, ensure_ascii=False, default=str)
    expected = _describe_schema(get_adapter(annotation).json_schema())
    return UserError(f"{key} is {actual}, but must be {expected}")


def _describe_schema(schema: dict[str, Any]) -> str:
    match schema:
        case {"title": description}:
            return description
        case {"anyOf": alternatives}:
            return ", or ".join(map(_describe_schema, alternatives))
        case {"const": value}:
            return format_value(value)
        case {"enum": choices}:
            return " or ".join(map(format_value, choices))
        case {"type": "array"}:
            size = "non-empty " if schema.get("minItems") else ""
            uniqueness = " without repeats" if schema.get("uniqueItems") else ""
            items = f" (each {_describe_schema(schema['items'])})" if schema.get("items") else ""
            return f"a {size}list{uniqueness}{items}"
        case {"type": type_name, "minimum": minimum, "maximum": maximum}:
            return f"{TYPE_DESCRIPTIONS[type_name]} from {minimum} to {maximum}"
    bounds = (f"{text} {schema[key]}" for key, text in BOUND_DESCRIPTIONS.items() if key in schema)
    return f"{TYPE_DESCRIPTIONS[schema['type']]} {' and '.join(bounds)}".rstrip()
