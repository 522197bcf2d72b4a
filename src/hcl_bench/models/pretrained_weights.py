"""Loading of pretrained weights and of the input format they were trained on."""

import re
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from pickle import UnpicklingError
from statistics import fmean
from typing import Any

import torch
from hydra.utils import instantiate
from torch import Tensor

from hcl_bench.data.preprocessing.tokenization import load_tokenizer
from hcl_bench.errors import UserError, format_list, summarize_error
from hcl_bench.models import zoo
from hcl_bench.settings.schema import DatasetSettings, InputSpec, ModelSettings

TORCHVISION, TIMM, HUGGINGFACE = (
    f"hcl_bench.models.zoo.{library}_model" for library in ("torchvision", "timm", "huggingface")
)


@dataclass(frozen=True)
class PretrainedWeights:
    """A library's weights and input format for a model. `spec` can apply even without weights."""

    weights: dict[str, Tensor] = field(default_factory=dict)
    spec: InputSpec = field(default_factory=InputSpec)
    arguments: dict[str, Any] = field(default_factory=dict)  # defaults for the model's arguments
    lacks_classifier: bool = False


def load_pretrained_weights(
    model: ModelSettings, name: str | None, dataset: DatasetSettings
) -> PretrainedWeights:
    """Load weights from the model's library. `name` is the `weights` setting, unless a path."""
    arch = str(model.arguments.get("arch"))
    if model._target_ == TORCHVISION and name:
        return _load_torchvision_weights(arch, name)
    if name and (name != "DEFAULT" or model._target_ not in (TIMM, HUGGINGFACE)):
        raise UserError(f"weights is {name}, but must be a run directory or a state dict file")
    if model._target_ not in (TIMM, HUGGINGFACE):
        return PretrainedWeights()
    pretrained = bool(name or model.arguments.get("pretrained"))
    options = {k: v for k, v in model.arguments.items() if k not in ("arch", "pretrained")}
    load = _load_timm_weights if model._target_ == TIMM else _load_huggingface_weights
    try:
        # Seeded, because a layer that the checkpoint lacks would give every process another run id.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return load(arch, pretrained, instantiate(options, _convert_="all"), dataset)
    except UserError:
        raise
    except Exception as error:  # the hub client raises many exception types
        settings = {f"model.{key}": value for key, value in ({"arch": arch} | options).items()}
        if model._target_ == TIMM and dataset.image_size:
            settings["dataset.image_size"] = dataset.image_size
        assignments = format_list(f"{key}={value}" for key, value in settings.items())
        raise UserError(f"cannot load {assignments}: {summarize_error(error)}") from error


def adapt_torchvision_weights(
    arch: str, path: Path, weights: dict[str, Tensor]
) -> PretrainedWeights:
    """Rename legacy keys and drop auxiliary heads if `weights` is a torchvision checkpoint."""
    from torchvision import models

    zoo.check_torchvision_name(arch)
    converted = {
        re.sub(r"(denselayer\d+\.(?:norm|conv))\.([12])\.", r"\1\2.", key): tensor
        for key, tensor in weights.items()
        if not key.lower().startswith("aux")
    }
    entries = models.get_model_weights(arch)
    matches = [entry for entry in entries if Path(entry.url).name == path.name]
    if not matches and converted.keys() == weights.keys():
        return PretrainedWeights(weights)
    return _add_input_spec(arch, matches[0] if matches else entries["DEFAULT"], converted)


def _load_torchvision_weights(arch: str, name: str) -> PretrainedWeights:
    from torchvision import models

    zoo.check_torchvision_name(arch)
    entries = models.get_model_weights(arch).__members__
    if name not in entries:
        raise UserError(
            f"weights is {name}, but must be an existing path or {format_list(entries)}"
        )
    entry = entries[name]
    cached_path = Path(torch.hub.get_dir(), "checkpoints", Path(entry.url).name)
    try:
        weights = entry.get_state_dict(
            progress=sys.stderr.isatty(), check_hash=True, weights_only=True
        )
    except (OSError, RuntimeError, EOFError, UnpicklingError) as error:
        if cached_path.exists():  # torch checks the hash only while it downloads
            raise UserError(
                f"cannot read weights={name} ({summarize_error(error)}): delete {cached_path}"
            ) from error
        raise UserError(
            f"cannot download {entry.url} ({summarize_error(error)}): "
            "download it manually and pass the file as weights=FILE"
        ) from error
    return adapt_torchvision_weights(arch, cached_path, weights)


def _add_input_spec(arch: str, entry: Any, weights: dict[str, Tensor]) -> PretrainedWeights:
    inputs = entry.transforms()
    mean, std, mode = tuple(inputs.mean), tuple(inputs.std), inputs.interpolation.value
    spec = InputSpec(inputs.crop_size[0], mean, std, interpolation=mode)
    return PretrainedWeights(
        weights, spec, {"transform_input": True} if arch in zoo.ARCHS_WITH_AUX_LOGITS else {}
    )


def _load_timm_weights(
    arch: str, pretrained: bool, options: dict[str, Any], dataset: DatasetSettings
) -> PretrainedWeights:
    """Return the weights as timm adapts them to `options` and to the image size and channels."""
    timm, name = zoo.import_extra("timm"), zoo.to_timm_name(arch)
    resolved = timm.models.resolve_model_input_args(name, **options)
    config = resolved["pretrained_cfg"]
    model_channels = resolved.get("in_chans", config["input_size"][0])
    model_size = timm.layers.to_2tuple(resolved.get("img_size", config["input_size"][1:]))
    channels = options.get("in_chans") or dataset.channels or model_channels
    image_size = dataset.image_size or model_size[-1]
    has_fixed_size = config.get("fixed_input_size", False)

    # Arguments are part of the run id, so only those that change the model are added.
    arguments = {"in_chans": channels} if channels != model_channels else {}
    if has_fixed_size and tuple(model_size) != (image_size, image_size):
        arguments["img_size"] = image_size
    mean, std = (
        tuple(values) if len(values) == channels else (fmean(values),) * channels
        for values in (config["mean"], config["std"])
    )
    spec = InputSpec(config["input_size"][-1] if dataset.image_size else image_size, mean, std)
    if not pretrained:
        return PretrainedWeights(spec=spec if has_fixed_size else InputSpec(), arguments=arguments)

    # With another num_classes, timm discards the classifier, whose shape `options` can change.
    model = timm.create_model(name, pretrained=True, **arguments | options | {"num_classes": 1})
    classifiers = config["classifier"]
    prefixes = tuple(
        f"{n}." for n in ([classifiers] if isinstance(classifiers, str) else classifiers)
    )
    weights = {k: v for k, v in model.state_dict().items() if not k.startswith(prefixes)}
    # Bicubic is timm's default, and is the closest mode to its other filters, such as Lanczos.
    mode = "bilinear" if config.get("interpolation") == "bilinear" else "bicubic"
    spec = replace(spec, interpolation=mode)
    return PretrainedWeights(weights, spec, arguments, lacks_classifier=True)


def _load_huggingface_weights(
    arch: str, pretrained: bool, options: dict[str, Any], dataset: DatasetSettings
) -> PretrainedWeights:
    """Return every weight that transformers loads from the checkpoint, except the output layer."""
    transformers = zoo.import_extra("transformers")
    config, tokenizer = zoo.load_huggingface_config(arch, **options), load_tokenizer(arch)
    text_config = config.get_text_config()
    position_count = getattr(text_config, "max_position_embeddings", None) or -1  # -1: no limit
    limits = (dataset.max_tokens, tokenizer.model_max_length, position_count)
    spec = InputSpec(tokenizer=arch, max_tokens=min(limit for limit in limits if limit > 0))

    # A decoder classifies the last token that is not its pad_token_id. Other models follow the
    # attention mask, and some (RoBERTa) derive positions from pad_token_id, so theirs must stay.
    is_decoder = not (
        config.is_encoder_decoder or type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    )
    arguments = {}
    if is_decoder and text_config.pad_token_id != tokenizer.pad_token_id:
        if "pad_token_id" in options:
            raise UserError(
                f"model.pad_token_id is {options['pad_token_id']}, but must be "
                f"{tokenizer.pad_token_id}, the id that the tokenizer pads with"
            )
        arguments["pad_token_id"] = text_config.pad_token_id = tokenizer.pad_token_id
    if not pretrained:
        return PretrainedWeights(spec=spec, arguments=arguments)

    config.num_labels += 1  # so that transformers reports a stored output layer as mismatched
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # it would warn that the classifier is new
    try:
        model, loading_info = transformers.AutoModelForSequenceClassification.from_pretrained(
            arch, config=config, ignore_mismatched_sizes=True, output_loading_info=True
        )
    finally:
        transformers.logging.set_verbosity(verbosity)
    mismatched = {key for key, *_ in loading_info["mismatched_keys"]}
    prefix = f"{model.base_model_prefix}."
    if resized := sorted(key for key in mismatched if key.startswith(prefix)):
        raise ValueError(f"the checkpoint has another shape for {format_list(resized, 4)}")
    new_keys = mismatched.union(loading_info["missing_keys"])
    weights = {k: v for k, v in model.state_dict().items() if k not in new_keys}
    return PretrainedWeights(weights, spec, arguments, lacks_classifier=True)
