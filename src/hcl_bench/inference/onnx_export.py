"""Conversion of an exported backbone to ONNX, verified with onnxruntime."""

from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor, nn

from hcl_bench.errors import UserError, format_list, summarize_error
from hcl_bench.inputs import Inputs, call_model, get_tensors, map_inputs

REQUIRED_PACKAGES = ("onnx", "onnxscript", "onnxruntime")
VERIFIED_BATCH_SIZES = (1, 5)  # both differ from the traced batch size
TOLERANCE = 1e-3  # relative to the largest logit, or absolute if that is below 1


def require_onnx() -> None:
    if missing := [name for name in REQUIRED_PACKAGES if not find_spec(name)]:
        raise UserError(f'ONNX export needs {format_list(missing)}: pip install ".[onnx]"')


def export_onnx(
    program: torch.export.ExportedProgram, backbone: nn.Module, example: Inputs, path: Path
) -> None:
    """Write `program` to `path`, unless onnxruntime fails to reproduce the logits of `backbone`."""
    try:
        torch.onnx.export(
            program, f=path, output_names=["logits"], external_data=False, verbose=False
        )
        _verify_logits(path, backbone, example)
    except Exception as error:  # the exporter and onnxruntime raise many exception types
        path.unlink(missing_ok=True)
        raise UserError(
            f"cannot export {path.name}, so use backbone.pt2: {summarize_error(error)}"
        ) from error


def _verify_logits(path: Path, backbone: nn.Module, example: Inputs) -> None:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    generator = torch.Generator().manual_seed(0)

    def make_random_batch(tensor: Tensor) -> Tensor:
        """Randomize floats only, because the valid range of integer inputs is unknown."""
        batch = tensor[[0] * max(VERIFIED_BATCH_SIZES)]
        return batch.normal_(generator=generator) if batch.is_floating_point() else batch

    inputs = map_inputs(make_random_batch, example)
    with torch.no_grad():
        expected = call_model(backbone, inputs)
    tolerance = TOLERANCE * max(1.0, float(expected.nan_to_num().abs().max()))
    for size in VERIFIED_BATCH_SIZES:
        arrays = (tensor[:size].numpy() for tensor in get_tensors(inputs))
        feed = {node.name: x for node, x in zip(session.get_inputs(), arrays, strict=True)}
        actual = torch.from_numpy(session.run(None, feed)[0]).reshape(expected[:size].shape)
        if not actual.allclose(expected[:size], rtol=0, atol=tolerance, equal_nan=True):
            difference = (actual - expected[:size]).abs().max()
            raise ValueError(
                f"onnxruntime's logits differ from torch's by {difference:.3g} at batch size {size}"
            )
