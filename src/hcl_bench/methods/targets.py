"""Validation of the labels that user code passes to a loss."""

import torch
from torch import Tensor

from hcl_bench.errors import UserError

SUM_TOLERANCE = 0.02  # allows for probabilities that were rounded to bfloat16


def validate_labels(labels: Tensor, logits: Tensor, ignore_index: int | None = None) -> None:
    """Reject `labels` that are neither class indices nor class probabilities for `logits`.

    Checking values synchronizes with the device, so compiled or captured code checks only shapes.
    """
    sample_count, width = len(logits), logits[0].numel()
    class_count, is_soft = max(2, width), labels.is_floating_point()
    is_scalar = labels.shape in ((sample_count,), (sample_count, 1))
    is_distribution = is_soft and labels.shape == (sample_count, class_count)
    if not (is_distribution or (is_scalar and (width == 1 or not is_soft))):
        raise UserError(
            f"labels have shape {tuple(labels.shape)} and dtype {labels.dtype}, but must be "
            f"integer classes of shape ({sample_count},) or probabilities of shape "
            f"({sample_count}, {width}): multi-label and regression targets are not supported"
        )
    if torch.compiler.is_compiling() or (
        labels.is_cuda and torch.cuda.is_current_stream_capturing()
    ):
        return
    values = labels if is_soft or ignore_index is None else labels.where(labels != ignore_index, 0)
    low, high = (bound.item() for bound in values.aminmax())
    maximum, tolerance = (1, SUM_TOLERANCE) if is_soft else (class_count - 1, 0)
    if not 0 <= low <= high <= maximum + tolerance:
        raise UserError(
            f"labels range from {low:g} to {high:g}, but must be "
            f"{'probabilities' if is_soft else 'classes'} from 0 to {maximum}"
        )
    if is_distribution:
        low, high = (bound.item() for bound in labels.float().sum(dim=1).aminmax())
        if max(1 - low, high - 1) > SUM_TOLERANCE:
            raise UserError(
                f"labels of shape {tuple(labels.shape)} have row sums from {low:g} to {high:g}, "
                "but each row must sum to 1: multi-label (multi-hot) targets are not supported"
            )
