"""Public API: `run_study` and `compare` run a study, and `analyze` evaluates a trained model."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pandas as pd
from pydantic import Field
from torch import nn
from torch.utils.data import DataLoader, Dataset

from hcl_bench.cli.config import build_python_settings, load_settings
from hcl_bench.console import log_message
from hcl_bench.data.lazy_samples import use_seed
from hcl_bench.data.readers.batch_readers import Collate, LabeledBatch, create_reader
from hcl_bench.data.readers.python_datasets import read_python_datasets
from hcl_bench.data.samples import Source
from hcl_bench.errors import UserError, format_list
from hcl_bench.evaluation.layer_analysis import score_layers
from hcl_bench.evaluation.loader_sampling import draw_samples
from hcl_bench.files import make_report_path
from hcl_bench.inference import TrainedModel
from hcl_bench.inputs import collate_samples, get_tensors, split_batch, to_label_array
from hcl_bench.models.backbone import build_backbone, get_architecture_name
from hcl_bench.report import frames
from hcl_bench.report.building import Report
from hcl_bench.settings.constraints import validate_value
from hcl_bench.settings.schema import Settings
from hcl_bench.study import runner
from hcl_bench.training.dataloader_split import make_batch_slices

Model = nn.Module | TrainedModel
ANALYSIS_BATCH_SIZE = 64


@dataclass(frozen=True)
class StudyResult:
    """The content of table.csv, gdv.csv and runs.csv, and the path of report.html."""

    table: pd.DataFrame
    layers: pd.DataFrame
    runs: pd.DataFrame
    report: Path


def run_study(*overrides: str) -> StudyResult:
    """Run the study that `python -m hcl_bench.train` runs with these `overrides`."""
    return _run_and_report(load_settings(*overrides))


def compare(
    make_model: Callable[..., nn.Module],
    train: Any,
    test: Any = None,
    *,
    validation: Any = None,
    groups: Any = None,
    collate_fn: Collate | None = None,
    name: str = "data",
    **settings: Any,
) -> StudyResult:
    """Run a study on your own model and data.

    `make_model` returns a new model on each call. The data are `(x, y)` arrays or map-style
    `Dataset`s, which reach the model unchanged. `groups` has a subject id for each sample of
    `train`, or is a dict of such arrays by split name. `settings` are the command line's, with a
    dict for each config group.
    """
    if isinstance(make_model, nn.Module):  # every run starts from a copy of its weights
        make_model = partial(deepcopy, make_model)
    parsed_settings = build_python_settings(make_model, name, settings)
    splits = {"train": train, "validation": validation, "test": test}
    build_model = partial(build_backbone, parsed_settings.model, ())
    source = read_python_datasets(splits, build_model, collate_fn, groups)
    return _run_and_report(parsed_settings, source)


def _run_and_report(settings: Settings, source: Source | None = None) -> StudyResult:
    with use_seed(0):  # restores the caller's generators
        report = Report(runner.run_study(settings, source))
    directory = make_report_path(settings.output_dir)
    if not settings.dry_run:
        report.write(directory)
        log_message(report.format_summary(directory))
    layers, runs = frames.build_layers_frame(report.rows), frames.build_runs_frame(report.rows)
    return StudyResult(report.frames["table"], layers, runs, directory / "report.html")


def analyze(
    model: Model | Mapping[str, Model],
    loader: Any,
    layers: Sequence[str] | None = None,
    *,
    samples: int = 2000,
    seed: int = 0,
    plot: str | Path | None = None,
) -> pd.DataFrame:
    """Return GDV and linear probe accuracy by layer, on at most `samples` from `loader`.

    `loader` is an iterable of batches, a `Dataset` or `(x, y)`. For a model from `load_run`, x is
    anything that it predicts. Nothing is trained, and the model is unchanged. A dict of models is
    evaluated on the same samples, and shares the figure that is saved at `plot`.
    """
    max_samples = validate_value("samples", samples, Annotated[int, Field(strict=True, ge=6)])
    layers = [layers] if isinstance(layers, str) else layers
    rows, shared_subset = [], None
    for name, item in model.items() if isinstance(model, Mapping) else [(None, model)]:
        module = item.backbone if isinstance(item, TrainedModel) else item
        with use_seed(seed):  # a loader that shuffles then gives the same samples each time
            if isinstance(item, TrainedModel):
                subset = draw_samples(_encode_batches(item, loader), max_samples, seed)
            else:
                shared_subset = subset = shared_subset or draw_samples(
                    _iterate_batches(loader), max_samples, seed
                )
        if subset.metadata_keys:
            log_message(f"Not passed to the model: {format_list(subset.metadata_keys)}")
        model_name = get_architecture_name(module) if name is None else name
        rows += [
            scores._asdict() | {"model": model_name}
            for scores in score_layers(module, subset, layers, seed)
        ]
    frame = pd.DataFrame(rows)
    if plot:
        from hcl_bench.report.layer_plot import plot_layers  # Matplotlib is slow to load

        plot_layers(frame, Path(plot))
    return frame


def _is_array_pair(data: Any) -> bool:
    """Return whether `data` is `(x, y)`, as opposed to a tuple of two batches."""
    if not (isinstance(data, tuple) and len(data) == 2) or isinstance(data[1], Mapping):
        return False
    return hasattr(data[1], "shape") or all(map(np.isscalar, data[1]))


def _iterate_batches(data: Any, collate: Collate | None = None) -> Iterable[Any]:
    """Return `data` as an iterable of collated batches."""
    if _is_array_pair(data):
        reader = create_reader("loader", data)
        slices = make_batch_slices(len(reader), ANALYSIS_BATCH_SIZE)
        return (reader.read(list(range(rows.start, rows.stop))) for rows in slices)
    if isinstance(data, Dataset):
        return DataLoader(data, ANALYSIS_BATCH_SIZE, collate_fn=collate or collate_samples)
    return data


def _encode_batches(model: TrainedModel, data: Any) -> Iterator[LabeledBatch]:
    """Yield the samples of `data` after the preprocessing of `model`, with their labels."""
    pairs = (
        [data]
        if _is_array_pair(data)
        else map(split_batch, _iterate_batches(data, model.collate_fn))
    )
    for raw, raw_labels in pairs:
        labels, start = to_label_array(raw_labels), 0
        for inputs in model.iterate_batches(raw):
            end = start + len(get_tensors(inputs)[0])
            yield inputs, labels[start:end]
            start = end
        if start != len(labels):
            raise UserError(f"loader has {start} inputs and {len(labels)} labels")
