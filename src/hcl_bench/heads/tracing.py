"""Tracing of a model's layers, shapes and call order with an example batch."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.backends import mha

from hcl_bench.errors import UserError, format_list
from hcl_bench.heads.head import Head
from hcl_bench.inputs import Inputs, call_model, map_inputs


@dataclass
class Call:
    """One call of a module. `start` and `end` are indices in the sequence of calls and returns."""

    start: int
    end: int = 0
    output: Tensor | None = None  # on the meta device: only the shape is kept


@dataclass(frozen=True)
class Layer:
    """The shape of a module's output."""

    shape: tuple[int, ...]  # of one sample
    batch_axis: int
    are_channels_last: bool  # as in tokens, and unlike a convolution's maps


@contextmanager
def use_eval_mode(model: nn.Module) -> Iterator[None]:
    """Enter evaluation mode without gradients, and restore each module's mode on exit."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training


@contextmanager
def install_hooks(
    model: nn.Module, hooks: Iterable[tuple[str, Callable[..., Any]]]
) -> Iterator[None]:
    """Temporarily install a forward hook, with keyword arguments, on each named module."""
    # The fast path of torch's transformers drops padding in inference, unlike in training.
    has_fast_path = not torch.compiler.is_compiling() and mha.get_fastpath_enabled()
    if has_fast_path:
        mha.set_fastpath_enabled(False)
    # Replace the hook dicts, because torch.compile can trace neither handles nor dict mutation.
    saved_hooks = []
    for key, (name, hook) in enumerate(hooks, start=1):
        module: Any = model.get_submodule(name)
        saved_hooks.append((module, module._forward_hooks, module._forward_hooks_with_kwargs))
        module._forward_hooks = dict([*module._forward_hooks.items(), (-key, hook)])
        module._forward_hooks_with_kwargs = dict([*saved_hooks[-1][2].items(), (-key, True)])
    try:
        yield
    finally:
        for module, forward_hooks, kwargs_flags in reversed(saved_hooks):
            module._forward_hooks, module._forward_hooks_with_kwargs = forward_hooks, kwargs_flags
        if has_fast_path:
            mha.set_fastpath_enabled(True)


def get_main_tensor(output: Any) -> Any:
    """Return `output.logits`, or the first item of a tuple (attention and recurrent layers)."""
    if not isinstance(output, Tensor):
        output = getattr(output, "logits", output)
    if isinstance(output, tuple | list) and output and not hasattr(output, "batch_sizes"):
        return output[0]
    return output


class Trace:
    """The layers of a model, with their shapes and their order."""

    def __init__(self, model: nn.Module, example: Inputs) -> None:
        self.model = model
        # Two samples, repeated if necessary, on which a method's loss is checked.
        self.example = map_inputs(lambda x: x.detach()[[0, -1]], example)
        for name, module in model.named_modules():
            if hasattr(module, "_orig_mod") or module._compiled_call_impl:
                raise UserError(
                    f"{name or 'the model'} is compiled, which bypasses hooks for heads: "
                    "attach them first, and then compile"
                )
        # Two batch sizes, because the batch axis is the one whose size differs between them.
        self.calls = _record_calls(model, example, batch_size=2)
        self._larger_batch_calls = _record_calls(model, example, batch_size=3)

    def get_layer(self, name: str) -> Layer:
        if error := self.get_layer_error(name):
            raise UserError(
                f"layer {name} {error}; choose from {format_list(self.list_usable_layers(), 200)}"
            )
        axis = self._find_batch_axes(name)[0]
        shape = list(self._get_output_shape(self.calls, name))
        del shape[axis]
        return Layer(tuple(shape), axis, len(shape) > 1 and self._are_channels_last(name, shape))

    def get_head_input_shape(self, head: Head) -> tuple[int, ...]:
        shape = self.get_layer(head.layer).shape
        return (shape[-1], *shape[:-1]) if head.channels_last else shape

    def find_last_module(self, name: str) -> str:
        """Return the innermost module that produces the output of layer `name`.

        With gradient checkpointing, timm calls a `Sequential`'s children but not the `Sequential`.
        """
        module = self.model.get_submodule(name)
        if type(module).forward is nn.Sequential.forward and "forward" not in vars(module):
            inner = f"{name}.{next(reversed(module._modules), '')}".lstrip(".")
            if not (self.get_layer_error(inner) or module._forward_hooks):
                return self.find_last_module(inner)
        return name

    def list_usable_layers(self) -> list[str]:
        usable = [name for name in self.calls if name and not self.get_layer_error(name)]
        return sorted(usable, key=lambda name: name.count("."))

    @property
    def returns_logits(self) -> bool:
        return not self.get_layer_error("") and len(self.get_layer("").shape) <= 1

    def get_output_width(self) -> int:
        if not self.returns_logits:
            raise UserError("the model must return logits shaped (batch, classes)")
        return math.prod(self.get_layer("").shape)

    def count_classes(self) -> int:
        """Return the number of classes: 2 for a model with a single logit."""
        return max(2, self.get_output_width())

    @cached_property
    def weight_layer_ends(self) -> list[int]:
        """The `Call.end` of each call of a module with a weight matrix or kernel."""
        return [
            call.end
            for name, module in self.model.named_modules()
            if any(weight.dim() > 1 for weight in module.parameters(recurse=False))
            for call in self.calls[name]
        ]

    def get_depth(self, name: str) -> int:
        return sum(end <= self.calls[name][0].end for end in self.weight_layer_ends)

    def list_modules_after(self, name: str) -> list[str]:
        end = self.calls[name][0].end
        return [other for other, calls in self.calls.items() if calls and calls[0].start > end]

    def get_layer_error(self, name: str) -> str | None:
        if name not in self.calls:
            return "is not in the model"
        calls = self.calls[name]
        if not calls:
            return "is never called"
        if len(calls) > 1:
            return f"is called {len(calls)} times in one pass, so its output is ambiguous"
        if calls[0].output is None or not calls[0].output.is_floating_point():
            return "returns neither a float tensor nor a tuple that starts with one"
        if len(self._find_batch_axes(name)) != 1:
            return "has no axis with one entry per sample"
        return None

    def _are_channels_last(self, name: str, shape: list[int]) -> bool:
        """Infer the layout from the last weight up to `name`, whose first axis is the channels."""
        end = self.calls[name][0].end
        modules_by_end = {
            call.end: module
            for other, module in self.model.named_modules()
            for call in self.calls[other]
            if call.end <= end and isinstance(module._parameters.get("weight"), Tensor)
        }
        last = modules_by_end.get(max(modules_by_end, default=None))  # type: ignore[arg-type]
        channels = len(last.weight) if last else None  # type: ignore[arg-type]
        if (shape[0] == channels) != (shape[-1] == channels):
            return shape[-1] == channels or isinstance(last, nn.Embedding)
        if len(shape) == 2:
            return not isinstance(last, nn.Conv1d | nn.BatchNorm1d)
        return type(last) in (nn.Linear, nn.LayerNorm) and shape[-1] == channels

    def _find_batch_axes(self, name: str) -> list[int]:
        sizes = zip(
            self._get_output_shape(self.calls, name),
            self._get_output_shape(self._larger_batch_calls, name),
            strict=False,
        )
        return [axis for axis, pair in enumerate(sizes) if pair == (2, 3)]

    @staticmethod
    def _get_output_shape(calls: dict[str, list[Call]], name: str) -> tuple[int, ...]:
        output = calls[name][0].output if calls[name] else None
        return () if output is None else tuple(output.shape)


def _record_calls(model: nn.Module, example: Inputs, batch_size: int) -> dict[str, list[Call]]:
    calls: dict[str, list[Call]] = {name: [] for name, _ in model.named_modules()}
    event_counter = count()

    def record_start(name: str, *_: Any) -> None:
        calls[name].append(Call(next(event_counter)))

    def record_end(name: str, _module: nn.Module, _inputs: Any, output: Any) -> None:
        calls[name][-1].end = next(event_counter)
        if isinstance(tensor := get_main_tensor(output), Tensor):
            calls[name][-1].output = torch.empty_like(tensor, device="meta")

    def repeat_first_sample(tensor: Tensor) -> Tensor:
        return tensor[[0] * batch_size]

    with ExitStack() as stack, use_eval_mode(model), install_hooks(model, []):
        for name, module in model.named_modules():
            stack.callback(module.register_forward_pre_hook(partial(record_start, name)).remove)
            stack.callback(module.register_forward_hook(partial(record_end, name)).remove)
        call_model(model, map_inputs(repeat_first_sample, example))
    return calls
