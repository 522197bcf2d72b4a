"""Construction and hashing of a built-in or user-defined backbone."""

import inspect
import re
from collections.abc import Callable
from typing import Any

from hydra.utils import instantiate
from torch import nn

from hcl_bench.code_hashing import (
    CodeHashes,
    get_stable_attributes,
    hash_code,
    hash_normalized_code,
    import_target,
    is_plain,
)
from hcl_bench.errors import UserError, format_list, summarize_error
from hcl_bench.settings.schema import ModelSettings


def build_backbone(
    model: ModelSettings, input_shape: tuple[int, ...], num_classes: int
) -> nn.Module:
    factory = _resolve_factory(model)
    parameters = inspect.signature(factory).parameters
    accepts_kwargs = any(
        parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()
    )
    data_arguments: dict[str, Any] = {"num_classes": num_classes}
    data_arguments |= (
        {"input_shape": input_shape, "in_channels": input_shape[0]} if input_shape else {}
    )
    arguments = {name: value for name, value in data_arguments.items() if name in parameters}
    if accepts_kwargs and inspect.isfunction(factory):  # as torchvision's and timm's builders are
        arguments["num_classes"] = num_classes
    for name in model.arguments:
        if name not in parameters and not accepts_kwargs:
            allowed = (
                format_list(name for name in parameters if name not in data_arguments)
                or "no arguments"
            )
            raise UserError(f"unknown setting model.{name}: {model.name} takes {allowed}")

    try:
        # Arguments can have a nested _target_.
        backbone = factory(**arguments | instantiate(model.arguments, _convert_="all"))
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"cannot build model {model.name}: {summarize_error(error)}") from error
    if not isinstance(backbone, nn.Module):
        raise UserError(f"model._target_ returned a {type(backbone).__name__}, not an nn.Module")
    return backbone


def hash_model(model: ModelSettings, backbone: nn.Module) -> CodeHashes | None:
    """Hash a user-defined model's code and structure. Return None for a built-in one.

    The normalized hash omits the initial weights, whose rounding depends on the CPU.
    """
    if str(model._target_).startswith("hcl_bench."):
        return None
    factory = _resolve_factory(model)
    module_types = list(dict.fromkeys(map(type, backbone.modules())))
    values = [
        {k: v for k, v in vars(module).items() if is_plain(v)} for module in backbone.modules()
    ]
    structure = re.sub(r"0x[0-9a-f]+", "", repr(backbone))
    tensors = [*backbone.parameters(), *backbone.buffers()]
    modules = [
        (name, type(module).__name__, get_stable_attributes(module))
        for name, module in backbone.named_modules()
    ]
    shapes = [(tuple(tensor.shape), tensor.requires_grad) for tensor in tensors]
    return CodeHashes(
        normalized=hash_normalized_code([factory, module_types, modules, shapes]),
        exact=hash_code([factory, module_types, structure, repr(values), tensors]),
    )


def get_architecture_name(backbone: nn.Module) -> str:
    timm_name = getattr(backbone, "pretrained_cfg", {}).get("architecture")
    huggingface_name = getattr(getattr(backbone, "config", None), "name_or_path", None)
    return str(timm_name or huggingface_name or type(backbone).__name__)


def _resolve_factory(model: ModelSettings) -> Callable[..., Any]:
    target = model._target_
    factory = target if callable(target) else import_target("model._target_", target)
    if not callable(factory):
        raise UserError(f"model._target_ is {model._target_}, but must name a class or function")
    return factory
