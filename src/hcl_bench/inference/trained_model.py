"""Inference with a stored run: prediction from raw inputs, and export of the backbone."""

import json
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

from hcl_bench.code_hashing import import_target
from hcl_bench.data.preprocessing.encoder import Preprocessing
from hcl_bench.data.preprocessing.table_encoding import TableEncoding
from hcl_bench.data.preprocessing.word2vec import WordVectors
from hcl_bench.data.readers.batch_readers import Collate
from hcl_bench.errors import UserError, format_list, summarize_error
from hcl_bench.evaluation.early_exit_forward import forward_with_early_exit
from hcl_bench.evaluation.measurement import ExitPoint
from hcl_bench.heads.head import FINE
from hcl_bench.heads.network import HeadedNetwork, to_class_logits
from hcl_bench.heads.tracing import Trace, get_main_tensor, use_eval_mode
from hcl_bench.inference.input_kinds import select_input_kind
from hcl_bench.inference.onnx_export import export_onnx, require_onnx
from hcl_bench.inputs import Inputs, call_model, get_tensors, map_inputs
from hcl_bench.methods.method import Method
from hcl_bench.models.backbone import build_backbone
from hcl_bench.settings.schema import ModelSettings
from hcl_bench.storage.checkpoints import load_final_weights
from hcl_bench.storage.record import Record
from hcl_bench.storage.store import RECORD_FILENAME, WEIGHTS_FILENAME, Store, read_record
from hcl_bench.training.hardware import Hardware
from hcl_bench.training.splits import make_split


@dataclass(frozen=True)
class TrainedModel:
    """A stored run that accepts its raw input type: arrays, datasets, tables, images or texts."""

    record: Record
    network: HeadedNetwork
    preprocessing: Preprocessing
    class_names: list[str]
    groups: dict[str, tuple[str, ...]]  # by level
    hardware: Hardware
    collate_fn: Collate | None = None

    @property
    def backbone(self) -> nn.Module:
        return self.network.backbone

    def logits(self, inputs: Any, early_exit: float | None = None) -> Tensor:
        """Return the backbone's logits or, with `early_exit`, those of each sample's exit."""
        forward: Callable[..., Any] = self.backbone
        if early_exit is not None:
            threshold = self.get_exit_point(early_exit).threshold
            forward = partial(forward_with_early_exit, self.network, threshold)
        return self._run_in_batches(
            lambda batch: get_main_tensor(call_model(forward, batch)), inputs
        )

    def predict(self, inputs: Any, early_exit: float | None = None) -> list[str]:
        """Return class names. `early_exit` is a tolerance of the run's early-exit curve."""
        indices = to_class_logits(self.logits(inputs, early_exit)).argmax(dim=1)
        return [self.class_names[index] for index in indices.tolist()]

    def get_exit_point(self, tolerance: float) -> ExitPoint:
        """Return the stored threshold for a validation accuracy drop of `tolerance` points."""
        *_, measurement = self.record.measurements.values()
        points = {point.tolerance: point for point in measurement.early_exit}
        if not points:
            raise UserError(
                f"early_exit={tolerance} needs a head that predicts the classes, but run "
                f"{self.record.run.id} has none: use a run of a variant such as hcl"
            )
        if isinstance(tolerance, bool) or tolerance not in points:
            raise UserError(
                f"early_exit is {tolerance!r}, but must be one of the stored tolerances "
                f"{format_list(f'{value:g}' for value in points)}"
            )
        return points[tolerance]

    def predict_coarse(self, inputs: Any, level: str | None = None) -> list[str]:
        """Return group names from the last branch trained on `level`, skipping later layers."""
        branches = [head for head in self.network.heads if head.target != FINE]
        matching = [head for head in branches if level in (None, head.target)]
        if not matching:
            levels = format_list({head.target: None for head in branches}) or "none"
            raise UserError(
                f"this run has no coarse branch for level={level}; its levels: {levels}"
            )
        head = matching[-1]
        logits = self._run_in_batches(
            partial(call_model, partial(self.network.forward_to, head.name)), inputs
        )
        return [self.groups[head.target][index] for index in logits.argmax(dim=1).tolist()]

    def export(self, folder: str | Path, onnx: bool = False) -> None:
        """Write the backbone to `folder`, in files that load with torch and without hcl_bench.

        With `onnx`, also write backbone.onnx, and verify it with onnxruntime.
        """
        if onnx:
            require_onnx()
        directory, preprocessing = Path(folder), self.preprocessing
        backbone = Hardware(torch.device("cpu")).move_to_device(deepcopy(self.backbone))
        shape = preprocessing.input_shape
        example = torch.zeros(1, *shape) if shape else preprocessing.example
        program = _export_program(backbone.eval(), example, has_fixed_shape=bool(shape))
        directory.mkdir(parents=True, exist_ok=True)
        torch.export.save(program, directory / "backbone.pt2")
        torch.save(backbone.state_dict(), directory / "state_dict.pt")
        metadata: dict[str, Any] = {
            "class_names": self.class_names,
            "input_shape": map_inputs(lambda tensor: tensor.shape[1:], example),
            "mean": preprocessing.mean.tolist(),
            "std": preprocessing.std.tolist(),
        }
        if len(shape) == 3:
            metadata["interpolation"] = preprocessing.spec.interpolation
        if preprocessing.columns:
            metadata["columns"] = preprocessing.columns
        if tokenizer := preprocessing.spec.tokenizer:
            metadata |= {"tokenizer": tokenizer, "max_tokens": preprocessing.spec.max_tokens}
        if vectors := self.preprocessing.vectors:
            vectors.save(directory)
            metadata["word_vectors"] = f"{vectors.key}.npz"
        if self.preprocessing.table:
            metadata["table"] = asdict(self.preprocessing.table)
        (directory / "preprocessing.json").write_text(json.dumps(metadata, indent=2))
        if onnx:
            export_onnx(program, backbone, example, directory / "backbone.onnx")

    def iterate_batches(self, inputs: Any) -> Iterator[Inputs]:
        """Yield the raw `inputs` in order, as the batches that the backbone takes."""
        for chunk in select_input_kind(self.preprocessing, self.collate_fn).encode_chunks(inputs):
            split = make_split(chunk, self.preprocessing, self.hardware)
            for batch, _ in split.iterate_batches(self.record.run.recipe.batch_size):
                yield batch

    def _run_in_batches(self, forward: Callable[[Any], Tensor], inputs: Any) -> Tensor:
        outputs = []
        with use_eval_mode(self.network):
            for batch in self.iterate_batches(inputs):
                # A batch of one breaks models that call squeeze().
                is_single = all(len(tensor) == 1 for tensor in get_tensors(batch))
                output = forward(_repeat_first_sample(batch))[:1] if is_single else forward(batch)
                outputs.append(output.cpu())
        return torch.cat(outputs)


def _repeat_first_sample(batch: Inputs) -> Any:
    return map_inputs(lambda tensor: tensor[[0, 0]], batch)


def _export_program(
    backbone: nn.Module, example: Inputs, has_fixed_shape: bool
) -> torch.export.ExportedProgram:
    """Export for any batch size, and without `has_fixed_shape` for any size the model allows."""
    inputs, shapes = _repeat_first_sample(example), torch.export.ShapesCollection()
    for tensor in get_tensors(inputs):
        sample_axes = range(1, 1 if has_fixed_shape else tensor.dim())
        shapes[tensor] = {0: Dim.DYNAMIC} | dict.fromkeys(sample_axes, Dim.AUTO)
    args, kwargs = call_model(lambda *args, **kwargs: (args, kwargs), inputs)
    # The program returns bare logits, so that loading it needs no library's output class.
    backbone.register_forward_hook(lambda _module, _inputs, output: get_main_tensor(output))
    try:
        return torch.export.export(backbone, args, kwargs, dynamic_shapes=shapes)
    except Exception as error:  # tracing raises many exception types
        raise UserError(
            f"torch.export cannot trace this model, so save .backbone with torch.save: "
            f"{summarize_error(error)}"
        ) from error


def load_run(
    folder: str | Path,
    device: str = "cpu",
    *,
    make_model: Callable[..., nn.Module] | None = None,
    method: type[Method] | None = None,
    collate_fn: Collate | None = None,
) -> TrainedModel:
    """Load the run in `folder`, which is `output_dir/runs/<id>`, onto `device`.

    Pass `make_model` or `method` if the run's model or method cannot be imported by name.
    `collate_fn` batches the samples of a `Dataset`, as in `compare`.
    """
    try:
        torch.empty(0, device=device)
    except (AssertionError, ImportError, RuntimeError) as error:  # by the kind of device
        raise UserError(f"device is {device}, which fails: {summarize_error(error)}") from error
    run_directory = Path(folder).expanduser().absolute()
    if not (run_directory / RECORD_FILENAME).is_file():
        raise UserError(f"{run_directory} is not a run: expected output_dir/runs/<id in runs.csv>")
    record = read_record(run_directory)
    if not record.measurements:
        raise UserError(
            f"run {run_directory.name} has no weights: only final runs with status=done do"
        )
    if not (run_directory / WEIGHTS_FILENAME).exists():
        raise UserError(
            f"{run_directory / WEIGHTS_FILENAME} is missing, as after `hcl-bench clean`: to "
            "retrain the run, delete its directory and repeat its study's command"
        )
    run, weights = record.run, load_final_weights(run_directory)
    shape, target = run.data.input_shape, run.model.target

    if "<" in target and not make_model:
        raise UserError(f"the run's model {target} is not importable: pass make_model=")
    model = ModelSettings(name=target, _target_=make_model or target, arguments=run.model.arguments)
    method = method or import_target("the run's method", run.method.target)
    with torch.random.fork_rng(devices=[]):  # preserve the caller's RNG state
        backbone = build_backbone(model, shape, len(weights.class_names))
        trace = Trace(backbone, torch.zeros(1, *shape) if shape else weights.example)
        network = HeadedNetwork(trace, run.heads, method(**run.method.hyperparameters).classifier)
    network.load_state_dict(weights.network)
    hardware = Hardware(torch.device(device), channels_last=run.numerics.channels_last)

    key = weights.word_vectors
    vectors = WordVectors.load(Store(run_directory.parents[1]).word_vectors, key) if key else None
    table = TableEncoding(**weights.table) if weights.table else None
    preprocessing = Preprocessing(
        shape,
        weights.mean,
        weights.std,
        run.data.strip,
        vectors,
        table,
        run.data.spec,
        weights.stored_size,
        weights.columns,
        weights.example,
        weights.table_path,
        weights.image_directory,
    )
    network = hardware.move_to_device(network).eval()
    return TrainedModel(
        record, network, preprocessing, weights.class_names, weights.groups, hardware, collate_fn
    )
