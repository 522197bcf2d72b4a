"""Live learning curves for TensorBoard."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from hcl_bench.errors import UserError
from hcl_bench.settings.schema import Settings
from hcl_bench.training.history import Epoch


@contextmanager
def open_curve_writer(title: str, settings: Settings) -> Iterator[Callable[[list[Epoch]], None]]:
    """Yield a function that writes the last epoch of a history."""
    if not settings.tensorboard:
        yield lambda history: None
        return
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError as error:
        raise UserError('tensorboard=true needs an extra: pip install ".[tensorboard]"') from error

    directory = settings.output_dir / "tensorboard" / re.sub(r"[^\w.=,]+", "_", title)
    with SummaryWriter(str(directory)) as writer:

        def write_last_epoch(history: list[Epoch]) -> None:
            for quantity in ("train_loss", "val_loss", "val_acc"):
                for output, value in getattr(history[-1], quantity).items():
                    writer.add_scalar(f"{quantity}/{output}", value, len(history))
            writer.flush()

        yield write_last_epoch
