"""Import and hashing of user code, so that editing the code changes the run id."""

import ast
import dis
import hashlib
import inspect
import io
import linecache
import pickle
import re
import sys
import sysconfig
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple
from uuid import uuid4

from hydra.utils import get_object
from omegaconf import DictConfig, OmegaConf

from hcl_bench.errors import UserError, summarize_error

EXCLUDED_PACKAGES = ("torch", "torchvision", "hcl_bench", "__main__")  # see `hash_code`
GENERATED_ATTRIBUTE = re.compile("__|_abc_")  # added to a class by Python or pydantic
# Functions whose results differ between processes. The order of a set depends on PYTHONHASHSEED.
VOLATILE_FUNCTION = re.compile(
    r"(time|perf_counter|monotonic|process_time)(_ns)?|now|utcnow|today|strftime|ctime|getpid|"
    r"gethostname|uuid[147]|mkdtemp|urandom|token_hex|random|randint|id|hash|repr|set|frozenset"
)
MIN_TIMESTAMP = 1.7e9  # November 2023, as a Unix time


class CodeHashes(NamedTuple):
    """The two hashes of a user-defined model or method."""

    normalized: str  # from `hash_normalized_code`
    exact: str  # from `hash_code`; it identifies runs that were stored without a behavior probe


def import_target(setting: str, target: str) -> Any:
    """Import the dotted name `target`. An error names `setting` as its source."""
    try:
        return get_object(target)
    except Exception as error:
        raise UserError(
            f"{setting} is {target}, which cannot be imported from PYTHONPATH or the "
            f"working directory: {summarize_error(error.__cause__ or error)}"
        ) from error


def get_target_name(target: Any) -> str:
    """Return the dotted name of a class or function, as `import_target` accepts it."""
    if isinstance(target, str):
        return target
    return f"{getattr(target, '__module__', '')}.{getattr(target, '__qualname__', '<unnamed>')}"


def hash_code(value: object) -> str:
    """Hash classes and functions, with the bytes of the user modules that they import.

    Those defined in a notebook or script have no module file, so their bytecode and the values
    that it references are hashed. Stored ids depend on the result, so it must not change.
    """
    return _hash_pickle(value, _serialize_source_files, is_normalized=False)


def hash_normalized_code(value: object) -> str:
    """Hash as `hash_code` does, but follow imports inside functions too.

    The result ignores comments, formatting, and values that differ between processes.
    """
    return _hash_pickle(value, _serialize_syntax_trees, is_normalized=True)


def get_stable_attributes(instance: object) -> dict[str, object]:
    """Return the plain attributes of `instance`, except those that differ between processes."""
    attributes = {name: value for name, value in vars(instance).items() if is_plain(value)}
    for base in type(instance).__mro__:
        if isinstance(constructor := vars(base).get("__init__"), FunctionType):
            attributes = _omit_volatile_values(attributes, constructor.__code__.co_filename)
    return attributes


def _hash_pickle(
    value: object, serialize_modules: Callable[[set[str]], bytes], is_normalized: bool
) -> str:
    pickler = _CodePickler(content := io.BytesIO(), is_normalized)
    try:
        pickler.dump(value)
    except (pickle.PicklingError, TypeError, AttributeError, ValueError, RecursionError):
        return uuid4().hex[:16]  # prevents reuse of the runs of an unpicklable value
    return hashlib.sha256(serialize_modules(pickler.modules) + content.getvalue()).hexdigest()[:16]


class _CodePickler(pickle.Pickler):
    """Pickles non-importable code by value, and collects the modules of importable code."""

    def __init__(self, file: io.BytesIO, is_normalized: bool) -> None:
        super().__init__(file, protocol=5)
        self.fast = True  # disables the memo, which can pickle equal values differently
        self.modules: set[str] = set()
        self._is_normalized = is_normalized
        self._visited: set[object] = set()

    def persistent_id(self, value: Any) -> Any:
        """Replace timestamps and sort sets. `reducer_override` is not called for built-in types."""
        if _is_timestamp(value):
            return "timestamp"
        if type(value) in (set, frozenset) and len(value) > 1:
            is_order_stable = all(isinstance(item, int | float) for item in value)
            return None if is_order_stable else sorted(value, key=repr)
        return None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ModuleType):
            self.modules |= {value.__name__} - {"__main__"}
            return str, (value.__name__,)
        if hasattr(value, "untyped_storage") and not isinstance(value, type):  # a tensor
            content = value.detach().cpu().double().contiguous().numpy()
            return tuple, ([hashlib.sha256(content).digest(), content.shape, value.requires_grad],)
        if isinstance(value, CodeType):
            return tuple, ([value.co_code, value.co_consts, value.co_names],)
        if isinstance(value, staticmethod | classmethod | property):
            return tuple, ([getattr(value, "fget", None) or value.__func__],)  # type: ignore[union-attr]
        if not isinstance(value, FunctionType | type):
            return NotImplemented
        if value.__module__ != "__main__" and "<" not in value.__qualname__:
            self.modules.add(value.__module__)
            return NotImplemented
        is_new = value not in self._visited
        self._visited.add(value)
        definition = is_new and _get_definition(value)
        if definition and self._is_normalized and isinstance(value, FunctionType):
            self.modules.update(_iterate_bytecode_imports(value.__code__))
            definition[-1] = _omit_volatile_values(definition[-1], value.__code__.co_filename)
        return tuple, ([value.__qualname__, definition],)


def _get_definition(value: FunctionType | type) -> list[Any]:
    if isinstance(value, type):
        attributes = {
            k: v
            for k, v in vars(value).items()
            if inspect.isfunction(v) or not GENERATED_ATTRIBUTE.match(k)
        }
        attributes.pop("__annotate_func__", None)  # it contains the class's line number
        return [value.__bases__, attributes]
    global_values = {
        name: value.__globals__[name]
        for name in _list_global_names(value.__code__)
        if name in value.__globals__
    }
    cells = [cell.cell_contents for cell in value.__closure__ or ()]
    return [value.__code__, value.__defaults__, value.__kwdefaults__, cells, global_values]


def _list_global_names(code: CodeType) -> list[str]:
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return [
        *code.co_names,
        *(name for nested_code in inner for name in _list_global_names(nested_code)),
    ]


def _iterate_bytecode_imports(code: CodeType) -> Iterator[str]:
    module = ""
    for instruction in dis.get_instructions(code):
        if instruction.opname == "IMPORT_NAME":
            yield (module := instruction.argval)
        elif instruction.opname == "IMPORT_FROM":
            yield f"{module}.{instruction.argval}"
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_bytecode_imports(constant)


def _serialize_syntax_trees(origins: set[str]) -> bytes:
    """Serialize `origins` and the user modules that their import statements name, transitively."""
    content = {}
    for name, file in _find_imported_files(origins, follows_nested=True).items():
        tree = _parse_source(file.read_bytes())
        content[name] = ast.unparse(tree) if tree else hashlib.sha256(file.read_bytes()).hexdigest()
    # Globals can come from data files. Those of a lazily imported module may not exist yet.
    for name, file in _find_imported_files(origins, follows_nested=False).items():
        if name in sys.modules and _is_user_file(file):
            content[name] += repr(_omit_volatile_values(_get_settings(name), str(file)))
    return repr(sorted(content.items())).encode()


def _get_settings(module: str) -> dict[str, object]:
    """Return the plain global values of `module`, with OmegaConf configs as plain values."""
    values = {
        name: OmegaConf.to_container(value) if isinstance(value, DictConfig) else value
        for name, value in vars(sys.modules[module]).items()
    }
    return {k: v for k, v in sorted(values.items()) if k[:2] != "__" and is_plain(v)}


def _find_imported_files(origins: set[str], follows_nested: bool) -> dict[str, Path]:
    """Map modules to their source files, whether or not they have been imported yet."""
    files, pending = {}, list(origins)
    while pending:
        name = pending.pop()
        if name in files or name.split(".")[0] in EXCLUDED_PACKAGES:
            continue
        if not ((spec := _find_module_spec(name)) and spec.has_location):
            continue
        file = Path(str(spec.origin))
        if file.is_file() and (_is_user_file(file) or name in origins):
            files[name] = file
            if _is_user_file(file) and (tree := _parse_source(file.read_bytes())):
                nodes = ast.walk(tree) if follows_nested else tree.body
                pending += [m for node in nodes for m in _list_node_imports(node, spec.parent)]
    return files


def _find_module_spec(name: str) -> ModuleSpec | None:
    """Locate module `name` without importing it or its parent packages."""
    parent_name = name.rpartition(".")[0]
    with suppress(ImportError, ValueError, KeyError):
        if name in sys.modules or not parent_name:
            return find_spec(name)
        if (parent := _find_module_spec(parent_name)) and parent.submodule_search_locations:
            return PathFinder.find_spec(name, list(parent.submodule_search_locations))
    return None


def _list_node_imports(node: ast.AST, package: str | None) -> list[str]:
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        with suppress(ImportError):  # a relative import outside a package
            module = resolve_name("." * node.level + (node.module or ""), package)
            return [module, *(f"{module}.{alias.name}" for alias in node.names)]
    return []


@cache
def _parse_source(source: str | bytes) -> ast.Module | None:
    """Return the syntax tree without docstrings, or None if `source` is not Python source."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return None
    for node in ast.walk(tree):
        is_definition = isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef)
        if is_definition and ast.get_docstring(node) is not None:  # type: ignore[arg-type]
            del node.body[0]  # type: ignore[attr-defined]
    return tree


def _omit_volatile_values(values: Mapping[str, object], filename: str) -> dict[str, object]:
    """Omit timestamps, and the plain values that `filename` derives from a volatile function."""
    names = (
        _find_volatile_names("".join(linecache.getlines(filename)))
        if _is_user_file(Path(filename))
        else set()
    )
    return {
        name: value
        for name, value in values.items()
        if not (_is_timestamp(value) or (name in names and is_plain(value)))
    }


@cache
def _find_volatile_names(source: str) -> set[str]:
    """Return the variables and attributes that are assigned from a `VOLATILE_FUNCTION` or a set."""
    names: set[str] = set()

    def is_volatile(node: ast.AST) -> bool:
        if isinstance(node, ast.Call):
            return bool(VOLATILE_FUNCTION.fullmatch(_get_identifier(node.func)))
        return isinstance(node, ast.Set | ast.SetComp) or _get_identifier(node) in names

    tree = _parse_source(source)
    for node in ast.walk(tree) if tree else ():
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            if any(map(is_volatile, ast.walk(node.value))):
                elements = [e for target in targets for e in getattr(target, "elts", [target])]
                names.update(filter(None, map(_get_identifier, elements)))
    return names


def _get_identifier(node: ast.AST) -> str:
    return getattr(node, "id", "") or getattr(node, "attr", "")


def _is_timestamp(value: object) -> bool:
    return isinstance(value, datetime) or (
        type(value) is float and MIN_TIMESTAMP < value <= time.time()
    )


def _serialize_source_files(origins: set[str]) -> bytes:
    files = sorted(_find_source_files(origins).items())
    return b"".join(file.read_bytes() + _serialize_constants(name, file) for name, file in files)


def _find_source_files(origins: set[str]) -> dict[str, Path]:
    """Map `origins` and their transitively imported user modules to source files."""
    files, pending = {}, list(origins)
    while pending:
        name = pending.pop()
        file = getattr(sys.modules.get(name), "__file__", None)
        if not file or name in files or name.split(".")[0] in EXCLUDED_PACKAGES:
            continue
        is_user_file = _is_user_file(Path(file))
        if is_user_file or name in origins:
            files[name] = Path(file)
        if is_user_file:
            pending += _list_imports(sys.modules[name], Path(file))
    return files


def _list_imports(module: ModuleType, file: Path) -> list[str]:
    origins = [
        value.__name__ if inspect.ismodule(value) else str(getattr(value, "__module__", ""))
        for value in vars(module).values()
    ]
    # A constant has no __module__, so the import statements are parsed too.
    imported = re.findall(r"^\s*from ([\w.]+) import", file.read_text("latin-1"), re.M)
    package = module.__package__
    return origins + [resolve_name(name, package) for name in imported if package or name[0] != "."]


def _serialize_constants(module: str, file: Path) -> bytes:
    """Serialize a user module's plain global values, which may come from data files."""
    values = vars(sys.modules[module]).items() if _is_user_file(file) else ()
    constants = {k: v for k, v in values if k[:2] != "__" and is_plain(v) and not _is_timestamp(v)}
    return repr(constants).encode()


def is_plain(value: object) -> bool:
    if isinstance(value, dict | list | tuple):
        return all(map(is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int | float | str | None)


@cache
def _is_user_file(file: Path) -> bool:
    installed = (sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib"))
    return not any(map(file.is_relative_to, installed))
