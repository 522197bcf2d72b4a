"""Serialization of dataclasses to JSON documents with a format version and a checksum."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from hcl_bench.errors import UserError, format_list
from hcl_bench.files import compute_digest

FORMAT_VERSION = 3  # of records, studies and checkpoints; 3 only adds optional fields to 2

Document = dict[str, Any]

_get_adapter: Callable[[Any], TypeAdapter] = cache(TypeAdapter)


class CorruptFileError(UserError):
    """A stored file fails its checksum or cannot be parsed, so its content may be recomputed."""


class UnknownKeyError(UserError):
    """An intact stored file has a key that matches no field, so it must not be overwritten."""


def serialize(value: Any) -> Document:
    """Return the non-default fields of `value`, so that a new field changes no id or checksum."""
    return _get_adapter(type(value)).dump_python(value, exclude_defaults=True, by_alias=True)


def deserialize[T](value_type: type[T], content: Any) -> T:
    """Validate `content` as `value_type`. An unknown key at any depth raises UnknownKeyError."""
    try:
        return _get_adapter(value_type).validate_python(content, extra="forbid")
    except ValidationError as error:
        if keys := [
            ".".join(map(str, detail["loc"]))
            for detail in error.errors()
            if detail["type"] == "unexpected_keyword_argument"
        ]:
            raise UnknownKeyError(f"unknown key {format_list(keys, 4)}") from error
        raise


def serialize_with_checksum(value: Any) -> Document:
    content = serialize(value)
    return {"format": FORMAT_VERSION, "checksum": compute_digest(content), **content}


def deserialize_verified[T](value_type: type[T], document: Document) -> T:
    content = omit_keys(document, "format", "checksum")
    if compute_digest(content) != document["checksum"]:
        raise ValueError("checksum mismatch")
    return deserialize(value_type, content)


def omit_keys(document: Document, *keys: str) -> Document:
    return {key: value for key, value in document.items() if key not in keys}


@contextmanager
def translate_decoding_errors(path: Path) -> Iterator[None]:
    """Name `path` in an UnknownKeyError, and report any other decoding error as corruption."""
    try:
        yield
    except UnknownKeyError as error:
        raise UnknownKeyError(
            f"{path} has {error}: read it with the hcl_bench version that wrote it"
        ) from error
    except UserError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise CorruptFileError(f"{path} is corrupt") from error


def read_document[T](path: Path, decode: Callable[[Document], T]) -> T:
    """Parse the JSON file at `path`, check its format version, and return `decode(document)`."""
    with translate_decoding_errors(path):
        document = json.loads(path.read_bytes())
        check_format_version(document["format"], path)
        return decode(document)


def check_format_version(version: int, path: Path) -> None:
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format={version}, written by a newer hcl_bench: upgrade to read it"
        )
