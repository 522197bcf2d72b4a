"""Streaming prediction for files, directories and tables."""

from collections.abc import Iterator, Sequence
from itertools import batched, groupby
from pathlib import Path
from typing import Any, NamedTuple

from hcl_bench.data.readers.table_cells import read_cells
from hcl_bench.errors import UserError
from hcl_bench.heads.network import to_class_logits
from hcl_bench.inference.input_kinds import (
    SAMPLE_CHUNK_SIZE,
    ImageInputs,
    TextInputs,
    is_table_file,
    iterate_items,
    select_input_kind,
)
from hcl_bench.inference.trained_model import TrainedModel


class Prediction(NamedTuple):
    """The predicted class of a file, or of the table row that `input` names as path:line."""

    input: str
    class_name: str
    probability: float


def predict_files(
    model: TrainedModel, paths: Sequence[Path], early_exit: float | None = None
) -> Iterator[Prediction]:
    """Yield a prediction for each sample in `paths`, holding one chunk of files at a time."""
    for names, inputs in _iterate_chunks(model, paths):
        scores, indices = to_class_logits(model.logits(inputs, early_exit)).softmax(1).max(dim=1)
        for name, index, score in zip(names, indices.tolist(), scores.tolist(), strict=True):
            yield Prediction(name, model.class_names[index], score)


def _iterate_chunks(model: TrainedModel, paths: Sequence[Path]) -> Iterator[tuple[list[str], Any]]:
    """Yield the names of consecutive samples, with the inputs for `TrainedModel.logits`."""
    kind = select_input_kind(model.preprocessing)
    suffixes = kind.suffixes if isinstance(kind, ImageInputs | TextInputs) else set()
    if not (suffixes or model.preprocessing.table):
        raise UserError(
            f"run {model.record.run.id} was trained on arrays, not on files or a table: "
            "pass arrays to load_run(RUN).predict in Python"
        )
    for is_table, group in groupby(paths, lambda path: not suffixes or is_table_file(path)):
        if is_table:
            for path in group:
                yield [f"{path}:{line}" for line in read_cells(path).index], path
        else:
            all_files = iterate_items(group, suffixes, (Path,), is_sorted=False)
            for files in batched(all_files, SAMPLE_CHUNK_SIZE):
                yield list(map(str, files)), list(files)
