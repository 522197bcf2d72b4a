"""Small studies and synthetic data and records, shared by the tests."""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from fork_server import run_python

from hcl_bench.cli.config import load_settings
from hcl_bench.evaluation.measurement import LayerMetrics, Measurement, pack_classes
from hcl_bench.settings.points import Point
from hcl_bench.settings.schema import Recipe
from hcl_bench.storage import checkpoints
from hcl_bench.storage.record import Provenance, Record
from hcl_bench.storage.results import Result
from hcl_bench.storage.run import MethodSpec, ModelSpec, NumericsConfig, Run, TrainingData
from hcl_bench.storage.study_record import (
    Conditions,
    DatasetMetadata,
    ModelMetadata,
    Study,
    Trial,
    VariantRecord,
)
from hcl_bench.study.comparison import Comparison
from hcl_bench.study.setup import Setup
from hcl_bench.training.hardware import choose_hardware, configured_torch
from hcl_bench.training.history import Epoch
from hcl_bench.training.train_step import TrainStep

ROOT = Path(__file__).parents[1]
TINY = ("budget=smoke", "device=cpu", "train_size=200", "test_size=100", "probe_samples=100")
TINY += ("train_size_includes_validation=true", "checkpoint_seconds=0")
# The first release's defaults, except for each model's weight decay and heads.
FORMAT1_RECIPE = ("protocol=paper", "schedule=cosine", "lam_profile=constant")
PINNED = ("lr=0.03", "lam=0.3", "seeds=[0]")
TRAIN = (sys.executable, "-m", "hcl_bench.train")


def make_setup(*overrides):
    settings = load_settings(*TINY, *overrides)
    return Setup(settings, choose_hardware(settings))


def get_default_config(setup, variant):
    resolved_variant = setup.variants[variant]
    return resolved_variant.get_config(resolved_variant.space.center)


def build_network(setup, variant, seed=0):
    return setup.workload.build_network(get_default_config(setup, variant), seed)


def take_steps(train_step, rates, progress=0.0):
    schedule = torch.tensor([[rate, progress] for rate in rates])
    train_step.enqueue_steps(train_step.sample_batches(seed=[0])[: len(rates)], schedule)
    return train_step.read_mean_losses()


def compute_first_gradients(*overrides):
    """Return the gradients of HCL's first step, with weight decay, from the momentum buffers."""
    setup = make_setup(*overrides)
    recipe = get_default_config(setup, "hcl").recipe
    train_step = TrainStep(
        build_network(setup, "hcl").train(), setup.workload.get_splits().train, recipe
    )
    torch.manual_seed(0)  # for dropout
    take_steps(train_step, [recipe.lr])
    return [state["momentum_buffer"] for state in train_step.get_optimizer_state()]


def compute_relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def run_tiny_study(*overrides):
    setup = make_setup(*overrides)
    with configured_torch(setup.workload.settings, setup.workload.hardware):
        return Comparison(setup).carry_out()


def get_run_ids(*overrides):
    return [task.run.id for task in Comparison(make_setup(*PINNED, *overrides)).make_plan().tasks]


def run_interrupted_study(monkeypatch, saves, *overrides):
    """Interrupt a study after `saves` checkpoints, and return the path of the last one."""
    save, run_directories = checkpoints.save_resume_checkpoint, []

    def save_and_interrupt(directory, run):
        save(directory, run)
        run_directories.append(directory)
        if len(run_directories) == saves:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(checkpoints, "save_resume_checkpoint", save_and_interrupt)
        run_tiny_study(*overrides)
    return run_directories[-1] / "resume.pt"


def get_run_directory(result, output_dir="outputs"):
    return Path(output_dir, "runs", result.run.id)


def load_stored_weights(result, output_dir="outputs"):
    return checkpoints.load_final_weights(get_run_directory(result, output_dir)).network


def are_tensors_equal(first, second):
    return bool(first) and all(torch.equal(tensor, second[name]) for name, tensor in first.items())


def run_cli(*arguments):
    return run_python(*TRAIN[1:], *arguments)


def find_last_report(output_dir="outputs"):
    return max(Path(output_dir, "reports").iterdir())


def read_report_csv(name, output_dir="outputs"):
    return pd.read_csv(find_last_report(output_dir) / f"{name}.csv")


def save_image_set(name, data_dir="data", per_class=4):
    """Write random images with the class names and the shape of the built-in data set `name`."""
    level = next(iter(load_settings(f"dataset={name}").dataset.hierarchy.values()))
    classes = sorted(member for group in level.values() for member in group)
    shape = (32, 32, 3) if name.startswith("cifar") else (28, 28)
    labels = np.arange(per_class * len(classes)) % len(classes)
    images = np.random.default_rng(0).integers(256, size=(len(labels), *shape), dtype=np.uint8)
    Path(data_dir).mkdir(exist_ok=True)
    splits = {"x_train": images, "y_train": labels, "x_test": images, "y_test": labels}
    np.savez(Path(data_dir, name), **splits, class_names=classes)


def save_newsgroups(data_dir="data", per_class=6):
    """Write posts in which each group has a unique word, and only test posts have "leakword"."""
    topics = load_settings("dataset=20newsgroups").dataset.hierarchy["topic"]
    for group in (name for names in topics.values() for name in names):
        word = "".join(filter(str.isalpha, group))
        for split, extra in (("train", ""), ("test", "leakword")):
            directory = Path(data_dir, "20newsgroups", f"20news-bydate-{split}", group)
            directory.mkdir(parents=True)
            for index in range(per_class):
                post = f"Subject: café\n\n{f'the {word} shared {extra} ' * (3 + index)}"
                (directory / str(index)).write_text(post, "latin-1")


def make_result(
    variant, seed, test=50.0, val=50.0, lr=0.1, stage="final", status="done", **changes
):
    """Return the `Result` of a synthetic study with one run, without training."""
    data = {"name": "cifar10", "builtin": True, "fingerprint": "f", "input_shape": (3, 32, 32)}
    data |= {"split_seed": 0, "train_size": 9, "validation_size": 9, "test_size": 100}
    model = {"name": "lenet5", "target": "hcl_bench.LeNet5", "arguments": {}, "source": None}
    recipe = Point({"epochs": 1, "augment": False} | changes.pop("recipe", {}))
    conditions = Conditions(
        dataset=DatasetMetadata(**data | changes.pop("dataset", {})),
        model=ModelMetadata(**model, hidden_layers=("conv1",), fast_paths=()),
        **{"weights": None, "budget": "quick", "recipe": recipe, "search_epochs": 1} | changes,
        **{"gdv_samples": 9, "probe_samples": 0, "device": "cpu", "precision": "float32"},
        **{"deterministic": False, "compile": False, "results_version": 1},
    )
    run = Run(
        data=TrainingData(fingerprint=repr(conditions), input_shape=(1,)),
        model=ModelSpec(target="hcl_bench.LeNet5"),
        method=MethodSpec(target=variant),
        recipe=Recipe(lr=lr, **recipe),
        seed=seed,
        numerics=NumericsConfig(device="cpu", precision="float32"),
    )
    layers = [LayerMetrics(name, -0.1, {}, 0.0) for name in ("input", "output")]
    measurement = Measurement({"output": test}, {"output": 99.0}, 1, layers, [])
    provenance = {"command": "", "commit": None, "versions": {}, "threads": 1, "finished": ""}
    record = Record(
        run=run,
        status=status,
        provenance=Provenance(**provenance, device="CPU", seconds={"training": 1.0}),
        history=[Epoch({"output": 1.0}, {"output": 1.0}, {"output": val})],
        best_epoch=0 if status == "done" else None,
        measurements={conditions.evaluation_config.key: measurement} if status == "done" else {},
    )
    point = Point({"lr": lr} | ({} if variant == "baseline" else {"lam": 1.0}))
    trial, choice = Trial(stage, point, seed, run.id), point if stage == "final" else None
    variant_record = VariantRecord(
        name=variant, definition=Point(), axes={}, trials=[trial], choice=choice
    )
    study = Study(
        id=run.id, conditions=conditions, variants=[variant_record], command="train", started=""
    )
    return Result(study, variant_record, trial, record)


def make_results_with_predictions(variant, accuracies, **changes):
    """Return a result for each of `accuracies`, or for four seeds if it is a single fraction.

    A run is correct on that leading fraction of 2,000 samples. None makes a diverged run.
    """
    labels, results = np.arange(2000) % 4, []
    accuracies = accuracies if isinstance(accuracies, list) else [accuracies] * 4
    for seed, accuracy in enumerate(accuracies):
        status = "diverged" if accuracy is None else "done"
        result = make_result(variant, seed, test=100 * (accuracy or 0), status=status, **changes)
        if accuracy is not None:
            is_correct = np.arange(2000) < round(2000 * accuracy)
            result.measured.predictions["output"] = pack_classes(
                np.where(is_correct, labels, 3 - labels)
            )
        study = replace(result.study, class_names=list("abcd"), test_labels=pack_classes(labels))
        variant_record = replace(result.variant_record, is_control=variant == "placebo")
        results.append(replace(result, study=study, variant_record=variant_record))
    return results


WORDS = "[PAD] [UNK] [CLS] [SEP] [MASK] good bad film book very".split()


def make_tiny_bert():
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16}
    regularization = {
        "hidden_dropout_prob": 0.0,
        "attention_probs_dropout_prob": 0.0,
        "initializer_range": 0.2,
    }
    config = BertConfig(vocab_size=len(WORDS), num_hidden_layers=3, **sizes, **regularization)
    return BertForSequenceClassification(config)


BLOCKING_SCHEDULE = """
import os, time

def get_factor(progress):
    while progress > 0.75 and os.path.exists("blocked"):
        time.sleep(0.01)
    return 1.0
"""


def block_last_epoch():
    """Return overrides whose runs wait before their last epoch until `unblock_last_epoch`."""
    Path("blocking_schedule.py").write_text(BLOCKING_SCHEDULE)
    Path("blocked").touch()
    return "schedule=blocking_schedule.get_factor", "model.widths=[16,16]", "epochs=4"


def unblock_last_epoch():
    Path("blocked").unlink()
