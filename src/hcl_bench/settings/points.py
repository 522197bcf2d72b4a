"""Points in a search space: one value for each of several named settings."""

from collections.abc import Mapping
from typing import Any

from pydantic_core.core_schema import no_info_after_validator_function

Scalar = bool | int | float | str | None
Value = Scalar | tuple[Scalar, ...]
Grid = Mapping[str, tuple[Value, ...]]

SYMBOLS = {"lam": "λ"}


class Point(dict[str, Value]):
    """Setting values by name. Points are hashable, so never mutate one."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __str__(self) -> str:
        return " ".join(f"{SYMBOLS.get(name, name)}={format_value(self[name])}" for name in self)

    @classmethod
    def __get_pydantic_core_schema__(cls, _source: Any, handler: Any) -> Any:
        """Validate as a dict of values, so that stored points can be deserialized."""
        return no_info_after_validator_function(cls, handler(dict[str, Value]))


def format_value(value: Value) -> str:
    """Format `value` in the syntax of a command-line override."""
    if isinstance(value, tuple):
        return f"[{','.join(map(format_value, value))}]"
    if value is None or isinstance(value, bool):
        return "null" if value is None else str(value).lower()
    return f"{value:g}" if isinstance(value, float) else str(value)


def get_sort_key(value: Value) -> tuple[Any, ...]:
    """Return a key that sorts null first, then numbers, then other values as strings."""
    return (1, value) if isinstance(value, int | float) else (2 * (value is not None), str(value))


def freeze_value(value: Any) -> Any:
    """Convert the lists in `value` to tuples, so that it is hashable."""
    return tuple(map(freeze_value, value)) if isinstance(value, list | tuple) else value
