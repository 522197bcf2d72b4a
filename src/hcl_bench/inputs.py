"""Batched model inputs, and how inputs and labels are taken from a sample or a collated batch.

Inputs are a tensor, or a tuple or dict of tensors, batch dimension first. A sample is a sequence
whose last item is the label, or a dict or dataclass with one of `LABEL_KEYS`. Every other numeric
field is an input. A dict's remaining fields, such as file names, are metadata.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields as dataclass_fields
from dataclasses import is_dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

from hcl_bench.errors import UserError, format_list, summarize_error

Inputs = Tensor | tuple[Tensor, ...] | Mapping[str, Tensor]
LABEL_KEYS = ("labels", "label", "target", "y")
SAMPLE_STRUCTURE = (
    "a sample must be (inputs, label) with the label as its last item, or a dict with the key "
    "label or labels"
)


def call_model(model: Callable[..., Any], inputs: Inputs) -> Any:
    if isinstance(inputs, Mapping):
        return model(**inputs)
    return model(*inputs) if isinstance(inputs, tuple) else model(inputs)


def map_inputs(function: Callable[[Any], Any], inputs: Any) -> Any:
    if isinstance(inputs, Mapping):
        return {name: function(part) for name, part in inputs.items()}
    return tuple(map(function, inputs)) if isinstance(inputs, tuple | list) else function(inputs)


def get_tensors(inputs: Inputs) -> list[Tensor]:
    if isinstance(inputs, Mapping):
        return list(inputs.values())
    return list(inputs) if isinstance(inputs, tuple) else [inputs]


def collate_samples(samples: list[Any]) -> Any:
    """Collate like torch's default, except that a list of numbers becomes one tensor."""
    return default_collate(list(map(_convert_number_lists, samples)))


def split_label(sample: Any) -> tuple[Any, Any]:
    """Return the other fields and the label of a sample, or of a batch of samples."""
    sample = _to_container(sample)
    if isinstance(sample, Mapping) and (key := next((k for k in LABEL_KEYS if k in sample), None)):
        return {name: field for name, field in sample.items() if name != key}, sample[key]
    if isinstance(sample, tuple | list) and len(sample) > 1:
        return sample[0] if len(sample) == 2 else tuple(sample[:-1]), sample[-1]
    raise UserError(SAMPLE_STRUCTURE)


def split_batch(batch: Any) -> tuple[Inputs, np.ndarray]:
    """Return the inputs and the labels of a collated `batch`."""
    fields, labels = split_label(batch)
    labels = to_label_array(labels)
    if isinstance(fields, Mapping):
        fields = {name: _stack_columns(field, labels.size) for name, field in fields.items()}
    return to_inputs(fields), labels


def to_float32(tensor: Tensor) -> Tensor:
    """Convert float64 to float32, and return a `tensor` of any other type unchanged."""
    return tensor.float() if tensor.dtype == torch.float64 else tensor


def to_label_array(labels: Any) -> np.ndarray:
    return np.asarray(labels.cpu() if isinstance(labels, Tensor) else labels)


def to_inputs(fields: Any) -> Inputs:
    """Convert an array, or a tuple or dict of arrays, to tensors. Metadata is left out."""
    if isinstance(fields, Mapping):
        if inputs := {k: _to_tensor(v, k) for k, v in fields.items() if is_numeric(v)}:
            return inputs
        raise UserError(f"inputs must be numeric, but none of {format_list(fields)} is")
    if isinstance(fields, tuple | list) and not _is_number_list(fields):
        return tuple(_to_tensor(field, f"input {index}") for index, field in enumerate(fields))
    return _to_tensor(fields, "inputs")


def list_metadata_keys(batch: Any) -> list[str]:
    fields, _ = split_label(batch)
    return [k for k in fields if not is_numeric(fields[k])] if isinstance(fields, Mapping) else []


def is_numeric(field: Any) -> bool:
    """Return whether `field` is a number, or a nested list or an array of numbers."""
    if isinstance(field, tuple | list):
        return bool(field) and is_numeric(field[0])
    if isinstance(field, Tensor) or hasattr(field, "columns"):
        return True
    array = np.asarray(field) if hasattr(field, "__array__") or np.isscalar(field) else None
    if array is not None and array.dtype == object:
        return bool(array.ndim and array.size) and is_numeric(array.flat[0])
    return array is not None and array.dtype.kind in "biufc"


def bind_inputs(model: nn.Module, inputs: Inputs, metadata_keys: Sequence[str] = ()) -> Inputs:
    """Return `inputs` in the structure and the float type that `model.forward` accepts.

    The only field of a dict is passed by position if `forward` has no parameter of its name.
    """
    signature = inspect.signature(model.forward)
    if keys := [key for key in metadata_keys if key in signature.parameters]:
        raise UserError(f"forward takes {format_list(keys)}, which must be numeric in each sample")
    if (
        isinstance(inputs, Mapping)
        and len(inputs) == 1
        and not inputs.keys() & signature.parameters
    ):
        first = next(iter(signature.parameters.values()), None)
        if first and first.kind <= first.POSITIONAL_OR_KEYWORD:
            (inputs,) = inputs.values()
    try:
        call_model(signature.bind, inputs)
    except TypeError as error:
        fields = format_list(inputs) if isinstance(inputs, Mapping) else len(get_tensors(inputs))
        raise UserError(
            f"forward({format_list(signature.parameters)}) does not accept the sample's inputs "
            f"({fields}): {error}; {SAMPLE_STRUCTURE}, and every other numeric field is an input"
        ) from error
    if any(weight.dtype == torch.float64 for weight in model.parameters()):
        return inputs
    return map_inputs(to_float32, inputs)


def conform_inputs(inputs: Inputs, example: Inputs) -> Inputs:
    """Return `inputs` in the structure and the dtypes of `example`, a result of `bind_inputs`."""
    tensors, expected_tensors = get_tensors(inputs), get_tensors(example)
    names = [f"input {index}" for index in range(len(expected_tensors))]
    if isinstance(example, Mapping):
        names = list(example)
    has_keys = isinstance(inputs, Mapping), isinstance(example, Mapping)
    if isinstance(inputs, Mapping) and all(has_keys) and inputs.keys() == set(names):
        tensors = [inputs[name] for name in names]
    elif len(tensors) != len(names) or all(has_keys) or (any(has_keys) and len(names) > 1):
        actual = format_list(inputs) if isinstance(inputs, Mapping) else f"{len(tensors)} tensors"
        raise UserError(f"inputs have {actual}, but the training samples had {format_list(names)}")
    converted = map(_convert_like, tensors, expected_tensors, names)
    return map_inputs(lambda _: next(converted), example)


def _convert_like(tensor: Tensor, expected: Tensor, name: str) -> Tensor:
    # Bytes are probably pixels that the training set's transform has not scaled.
    is_unscaled = tensor.dtype == torch.uint8 and expected.is_floating_point()
    is_lossy = tensor.is_floating_point() and not expected.is_floating_point()
    if tensor.dim() != expected.dim() or is_unscaled or is_lossy:
        raise UserError(
            f"{name} is {tensor.dtype} with sample shape {tuple(tensor.shape[1:])}, but the "
            f"training samples were {expected.dtype} with shape {tuple(expected.shape[1:])}"
        )
    return tensor.to(expected.dtype)


def _to_tensor(field: Any, name: str) -> Tensor:
    if isinstance(field, Tensor):
        return field
    if not is_numeric(field):
        raise UserError(
            f"{name} must be numeric, got {type(field).__name__}: convert texts and images to "
            f"tensors in the Dataset or in collate_fn; {SAMPLE_STRUCTURE}"
        )
    try:
        array = np.require(field, requirements="W")
        if array.dtype == object:  # such as a DataFrame with float and bool columns
            array = np.array(array.tolist(), np.float64)
        return torch.from_numpy(array.copy() if min(array.strides, default=0) < 0 else array)
    except (TypeError, ValueError) as error:
        raise UserError(
            f"{name} must be a rectangular array of numbers: {summarize_error(error)}"
        ) from error


def _is_number_list(field: Any) -> bool:
    return isinstance(field, list) and all(
        _is_number_list(item)
        if isinstance(item, list)
        else isinstance(item, int | float | np.number)
        for item in field
    )


def _to_container(sample: Any) -> Any:
    """Convert a dataclass to a dict, and move a named tuple's `label` or `labels` to its end."""
    if is_dataclass(sample) and not isinstance(sample, Mapping):
        return {field.name: getattr(sample, field.name) for field in dataclass_fields(sample)}
    if isinstance(sample, tuple) and (names := getattr(sample, "_fields", None)):
        return tuple(getattr(sample, name) for name in sorted(names, key=LABEL_KEYS[:2].count))
    return sample


def _convert_number_lists(field: Any) -> Any:
    if isinstance(field, Tensor | int):  # most fields, for which the checks below are slow
        return field
    field = _to_container(field)
    if _is_number_list(field) and len({isinstance(item, list) for item in field}) == 1:
        return _to_tensor(field, "a list in a sample")
    is_container = isinstance(field, Mapping | tuple | list)
    return map_inputs(_convert_number_lists, field) if is_container else field


def _stack_columns(field: Any, sample_count: int) -> Any:
    """Undo `default_collate`'s transposition of a list field into one tensor for each index."""
    if not isinstance(field, list) or not field:
        return field
    columns = [_stack_columns(column, sample_count) for column in field]
    if all(isinstance(x, Tensor) and x.shape[:1] == (sample_count,) for x in columns):
        return torch.stack(columns, dim=1)
    return field
