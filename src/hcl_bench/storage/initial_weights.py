"""Loading of the initial weights for fine-tuning."""

import argparse
import hashlib
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path, PosixPath
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hcl_bench.errors import UserError, format_list
from hcl_bench.models.pretrained_weights import (
    TORCHVISION,
    PretrainedWeights,
    adapt_torchvision_weights,
    load_pretrained_weights,
)
from hcl_bench.settings.schema import InputSpec, Settings
from hcl_bench.storage.checkpoints import load_final_weights, load_resume_checkpoint
from hcl_bench.storage.store import RECORD_FILENAME, RESUME_FILENAME, WEIGHTS_FILENAME, read_record

BACKBONE_PREFIX = "backbone."
NUMPY_CONSTRUCTORS: list[Any] = [np.float64(0).__reduce__()[0], np.zeros(0).__reduce__()[0]]
# Types that training scripts save with their weights. Unpickling them executes no code.
SAFE_GLOBALS: list[Any] = [
    *(argparse.Namespace, PosixPath, np.ndarray, np.dtype),
    *NUMPY_CONSTRUCTORS,
    # NumPy 1 pickles them under numpy.core, and NumPy 2 under numpy._core.
    *((function, f"numpy.core.multiarray.{function.__name__}") for function in NUMPY_CONSTRUCTORS),
    *(type(np.dtype(code)) for code in "?bBhHiIlLefdU"),
]


@dataclass(frozen=True)
class InitialWeights(PretrainedWeights):
    """A backbone's initial weights and their origin. Empty when training from scratch."""

    trained_on: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))  # sample digests
    class_names: list[str] | None = None
    run_directory: Path | None = None  # if the weights are those of a stored run

    @cached_property
    def digest(self) -> str | None:
        content = hashlib.sha256()
        for name, tensor in sorted(self.weights.items()):
            content.update(name.encode() + tensor.detach().double().numpy().tobytes())
        return content.hexdigest()[:16] if self.weights else None

    def adapt_to(self, backbone: nn.Module, class_names: list[str]) -> "InitialWeights":
        """Return the weights under the keys of `backbone`, with output rows matched by class name.

        Unmatched rows are dropped, as is an output layer of another size without class names.
        """
        model_state, weights = backbone.state_dict(), _strip_wrapper_prefix(self.weights, backbone)
        output_layer = [name for name, _ in backbone.named_parameters()][-1].rpartition(".")[0]
        output_keys = [
            name
            for name in weights
            if name in model_state and name.rpartition(".")[0] == output_layer
        ]
        resized = [
            name
            for name in model_state
            if name in weights and weights[name].shape != model_state[name].shape
        ]
        missing = [
            name for name in model_state if name not in weights and "num_batches" not in name
        ]
        mismatches = {
            "missing": [] if self.lacks_classifier else missing,
            "unknown": [name for name in weights if name not in model_state],
            "of another shape": [name for name in resized if name not in output_keys],
        }
        if any(mismatches.values()):
            details = "; ".join(
                f"{kind}: {format_list(names, 4)}" for kind, names in mismatches.items() if names
            )
            raise UserError(f"weights do not match the model ({details})")

        for name in output_keys:
            stored = weights.pop(name)
            has_class_rows = self.class_names and stored.shape == (
                len(self.class_names),
                *model_state[name].shape[1:],
            )
            if has_class_rows and self.class_names != class_names:
                rows = dict(zip(self.class_names or (), stored, strict=True))
                nan_row = torch.full_like(stored[0], torch.nan)  # `load_into` skips NaN values
                weights[name] = torch.stack([rows.get(label, nan_row) for label in class_names])
            elif name not in resized:
                weights[name] = stored
        return replace(self, weights=weights)

    def load_into(self, backbone: nn.Module) -> None:
        model_state = backbone.state_dict()  # not a new dict: some models need its version metadata
        for name, tensor in self.weights.items():
            model_state[name] = model_state[name].where(
                tensor.isnan(), tensor.to(model_state[name])
            )
        backbone.load_state_dict(model_state)


def load_initial_weights(settings: Settings) -> InitialWeights:
    model, source, dataset = settings.model, settings.weights, settings.dataset
    path = Path(source or "").expanduser()
    if not (source and path.exists()):
        return InitialWeights(**vars(load_pretrained_weights(model, source, dataset)))
    if path.name == RESUME_FILENAME or (
        path.name == WEIGHTS_FILENAME and path.with_name(RECORD_FILENAME).exists()
    ):
        path = path.parent
    untrained_model = replace(model, arguments=model.arguments | {"pretrained": False})
    defaults = load_pretrained_weights(untrained_model, None, dataset)
    if path.is_dir():
        return _read_run_weights(path, defaults)
    weights = _read_state_dict(path)
    if model._target_ == TORCHVISION:
        return InitialWeights(
            **vars(adapt_torchvision_weights(model.arguments["arch"], path, weights))
        )
    return InitialWeights(weights, defaults.spec, defaults.arguments)


def _read_run_weights(run_directory: Path, defaults: PretrainedWeights) -> InitialWeights:
    """Return the backbone weights of the best epoch of a finished or interrupted run."""
    spec, arguments = defaults.spec, dict(defaults.arguments)
    has_final_weights = (run_directory / WEIGHTS_FILENAME).exists()
    if (run_directory / RESUME_FILENAME).exists() and not has_final_weights:
        stored: Any = load_resume_checkpoint(run_directory)
        network = stored.state.closing.best_weights or stored.state.main.best_weights
    else:
        stored = load_final_weights(run_directory)
        network = stored.network
    if (run_directory / RECORD_FILENAME).exists():
        run = read_record(run_directory).run
        spec = spec if run.data.spec == InputSpec() or spec.tokenizer else run.data.spec
        arguments |= {k: v for k, v in run.model.arguments.items() if k == "transform_input"}
    weights = {
        name.removeprefix(BACKBONE_PREFIX): tensor
        for name, tensor in network.items()
        if name.startswith(BACKBONE_PREFIX)
    }
    return InitialWeights(
        weights,
        spec,
        arguments,
        trained_on=stored.trained_on.numpy(),
        class_names=stored.class_names,
        run_directory=run_directory,
    )


def _read_state_dict(path: Path) -> dict[str, Tensor]:
    message = f"weights is {path}, but must be a file of torch.save(model.state_dict())"
    with torch.serialization.safe_globals(SAFE_GLOBALS):
        try:
            content = torch.load(path, map_location="cpu", weights_only=True)
        except Exception as error:  # other file formats raise many exception types
            raise UserError(message + _describe_unsafe_globals(path)) from error
    for key in ("state_dict", "model_state_dict", "model"):  # as training scripts wrap it
        if isinstance(content, dict) and isinstance(content.get(key), dict):
            content = content[key]
    items = content.items() if isinstance(content, dict) else ()
    if not (weights := {str(name): value for name, value in items if isinstance(value, Tensor)}):
        raise UserError(message)
    if nan_keys := [name for name, tensor in weights.items() if tensor.isnan().any()]:
        raise UserError(f"weights is {path}, which has NaN in {format_list(nan_keys, 4)}")
    return weights


def _describe_unsafe_globals(path: Path) -> str:
    try:
        unsafe = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    except (ValueError, RuntimeError):
        return ""
    return f": it contains {format_list(sorted(unsafe), 4)}, which could execute code when loaded"


def _strip_wrapper_prefix(weights: dict[str, Tensor], backbone: nn.Module) -> dict[str, Tensor]:
    """Remove the key prefix and extra keys of a wrapper such as DataParallel or HeadedNetwork."""
    weights = {name.replace("_orig_mod.", ""): tensor for name, tensor in weights.items()}
    expected = [name for name, _ in backbone.named_parameters()]
    prefixes = [
        name.removesuffix(expected[0]) for name in weights if name.endswith(f".{expected[0]}")
    ]
    matches = [prefix for prefix in prefixes if all(prefix + name in weights for name in expected)]
    if expected[0] in weights or not matches:
        return weights
    if len(matches) > 1:
        raise UserError(
            f"weights contain the model more than once, under {format_list(matches)}: keep one"
        )
    return {k.removeprefix(matches[0]): v for k, v in weights.items() if k.startswith(matches[0])}
