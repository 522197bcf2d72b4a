"""Recipe settings whose value is a function of the user's."""

from collections.abc import Callable
from typing import Annotated, Any, Self

from pydantic import PlainValidator

from hcl_bench.code_hashing import get_target_name, hash_code, import_target
from hcl_bench.errors import UserError
from hcl_bench.settings.constraints import describe_as

FUNCTION_SETTINGS = ("optimizer", "schedule", "batch_transform")


class UserFunction(str):
    """The string `name@code_hash`, which run ids and records store, with its `function`.

    A stored record has only the string, so reading it imports no user code.
    """

    function: Callable[..., Any]

    @classmethod
    def from_callable(cls, function: Callable[..., Any]) -> Self:
        named = getattr(function, "func", function)  # of a functools.partial
        name = get_target_name(named if hasattr(named, "__qualname__") else type(named))
        value = cls(f"{name}@{hash_code(function)}")
        value.function = function
        return value

    def __deepcopy__(self, memo: dict) -> Self:
        return self


def _check_dotted_name(value: Any) -> str:
    if not (isinstance(value, str) and "." in value):
        raise ValueError("not a dotted name")
    return value


# A plain validator, because pydantic's own would convert a UserFunction to a str.
FunctionName = Annotated[
    str, PlainValidator(_check_dotted_name), describe_as("a function or its import path")
]


def import_function(setting: str, value: Any) -> Any:
    """Convert an import path in one of `FUNCTION_SETTINGS` to a `UserFunction`."""
    if setting not in FUNCTION_SETTINGS or type(value) is not str or "." not in value:
        return value
    if not callable(function := import_target(setting, value)):
        raise UserError(f"{setting} is {value}, which is not callable")
    return UserFunction.from_callable(function)
