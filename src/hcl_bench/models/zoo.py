"""Randomly initialized classifiers by name from torchvision, timm and Hugging Face."""

from importlib import import_module
from types import ModuleType
from typing import Any

from torch import nn

from hcl_bench.errors import UserError, format_list

ARCHS_WITH_AUX_LOGITS = ("googlenet", "inception_v3")


def torchvision_model(arch: str, num_classes: int, **options: Any) -> nn.Module:
    from torchvision import models

    check_torchvision_name(arch)
    if arch in ARCHS_WITH_AUX_LOGITS:  # their auxiliary classifiers would not be trained
        options = {"aux_logits": False, "init_weights": True} | options
    return models.get_model(arch, num_classes=num_classes, **options)


def timm_model(arch: str, num_classes: int, pretrained: bool = False, **options: Any) -> nn.Module:
    """Build a timm model. `pretrained` is ignored here: a study loads the weights once."""
    return import_extra("timm").create_model(to_timm_name(arch), num_classes=num_classes, **options)


def huggingface_model(
    arch: str, num_classes: int, pretrained: bool = False, **options: Any
) -> nn.Module:
    config = load_huggingface_config(arch, num_labels=num_classes, **options)
    model_class = import_extra("transformers").AutoModelForSequenceClassification
    return model_class.from_config(config).float()


def load_huggingface_config(arch: str, pad_token_id: int | None = None, **options: Any) -> Any:
    """Load the config of `arch`. Its pad token defaults to its EOS token, if it has only one."""
    config = import_extra("transformers").AutoConfig.from_pretrained(arch, **options)
    text_config = config.get_text_config()
    stored_ids = (getattr(text_config, name, None) for name in ("pad_token_id", "eos_token_id"))
    text_config.pad_token_id = next(
        (token_id for token_id in (pad_token_id, *stored_ids) if isinstance(token_id, int)), None
    )
    return config


def check_torchvision_name(arch: str) -> None:
    from torchvision import models

    if arch not in (names := models.list_models(models)):
        raise UserError(f"model.arch is {arch}, but must be one of {format_list(names, limit=100)}")


def to_timm_name(arch: str) -> str:
    """Strip the prefix `timm/`, which needs no hub. Other names with a slash are hub ids."""
    arch = arch.removeprefix("timm/")
    return f"hf-hub:{arch}" if "/" in arch and ":" not in arch else arch


def import_extra(library: str) -> ModuleType:
    try:
        return import_module(library)
    except ImportError as error:
        name = {"transformers": "huggingface"}.get(library, library)
        raise UserError(f'model={name} needs an extra: pip install ".[{name}]"') from error
