from pathlib import Path

import pytest
import torch
from support import (
    PINNED,
    are_tensors_equal,
    build_network,
    get_default_config,
    get_run_directory,
    load_stored_weights,
    make_setup,
    run_interrupted_study,
    run_tiny_study,
    take_steps,
)

from hcl_bench import gdv, load_run
from hcl_bench.settings.schema import Recipe
from hcl_bench.training.train_step import TrainStep

pytestmark = pytest.mark.cuda
DETERMINISTIC = (
    *PINNED,
    "device=cuda",
    "deterministic=true",
    "augment=true",
    "epochs=2",
    "batch_size=64",
)
MODELS = [("model=lenet5",), ("model=hinton", "model.dropout=true"), ("model=resnet18",)]


@pytest.mark.parametrize("model", ["lenet5", "hinton", "resnet18", "mlp"])
def test_cuda_results_match_cpu(model):
    options = (*PINNED, f"model={model}", "precision=float32", "lr=0.003", "variants=[hcl]")
    (cpu,), (cuda,) = (run_tiny_study(*options, f"device={device}") for device in ("cpu", "cuda"))
    for quantity in ("train_loss", "val_loss"):
        assert getattr(cuda.record.history[-1], quantity) == pytest.approx(
            getattr(cpu.record.history[-1], quantity), rel=0.01
        )
    for actual, expected in zip(cuda.measured.layers, cpu.measured.layers, strict=True):
        assert actual.gdv == pytest.approx(expected.gdv, abs=0.005)


@pytest.mark.parametrize("model", MODELS)
def test_deterministic_mode_is_reproducible(model):
    options = (*DETERMINISTIC, *model, "variants=[hcl]", "heads.kind=pooled")
    (first,), (repeated,) = (
        run_tiny_study(*options),
        run_tiny_study(*options, "output_dir=repeated"),
    )
    assert are_tensors_equal(load_stored_weights(first), load_stored_weights(repeated, "repeated"))


@pytest.mark.parametrize("variant", ["hcl", "simultaneous", "hidden_only"])
@pytest.mark.parametrize("model", ["lenet5", "resnet18"])
def test_graph_replay_matches_eager_step(model, variant):
    options = (*DETERMINISTIC, f"model={model}", f"variants=[{variant}]")
    (graph,) = run_tiny_study(*options)
    (eager,) = run_tiny_study(
        *options, f"model.fast_paths=[channels_last{',bfloat16' * (model != 'lenet5')}]"
    )
    assert are_tensors_equal(load_stored_weights(graph), load_stored_weights(eager))


def test_compiled_model_approximates_eager_model():
    options = (
        *PINNED,
        "device=cuda",
        "model=hinton",
        "variants=[hcl]",
        "epochs=3",
        "batch_size=64",
    )
    (eager,), (compiled,) = run_tiny_study(*options), run_tiny_study(*options, "compile=true")
    assert compiled.record.history[-1].val_loss == pytest.approx(
        eager.record.history[-1].val_loss, rel=0.03
    )


def test_train_step_never_synchronizes():
    setup = make_setup("device=cuda", "model=resnet18", "model.fast_paths=[]")
    network = build_network(setup, "hcl")
    train_step = TrainStep(network, setup.workload.get_splits().train, Recipe(augment=True))
    batch = train_step.sample_batches(seed=[0])[0]
    torch.cuda.set_sync_debug_mode("error")
    try:
        train_step._run_step(batch, batch[0], *torch.zeros(2, device="cuda"))
        with pytest.raises(RuntimeError, match="synchroniz"):
            train_step._loss_sums.tolist()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_gdv_on_cuda_matches_cpu():
    features, labels = torch.randn(1500, 3000).relu(), torch.arange(1500) % 7
    features += torch.randn(7, 3000)[labels]
    assert gdv(features.cuda(), labels.cuda()) == pytest.approx(gdv(features, labels), abs=1e-6)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_cuda_run_loads_on_either_device(device):
    (result,) = run_tiny_study(*PINNED, "device=cuda", "variants=[hcl]", "epochs=20")
    test = make_setup().workload.dataset.test
    predicted = (
        load_run(get_run_directory(result), device).logits(test.inputs).argmax(dim=1).numpy()
    )
    assert 100 * (predicted == test.labels).mean() == pytest.approx(result.get_accuracy(), abs=1.01)


@pytest.mark.parametrize("variant", ["hcl_decay", "dsn"])
def test_loss_weight_schedule_advances_inside_graph(variant):
    options = (*DETERMINISTIC, f"variants=[{variant}]", "epochs=4")
    (graph,), (eager,) = (
        run_tiny_study(*options),
        run_tiny_study(*options, "model.fast_paths=[channels_last]"),
    )
    assert graph.run.numerics.cuda_graph
    assert are_tensors_equal(load_stored_weights(graph), load_stored_weights(eager))

    setup = make_setup(*options)
    for progress, heads_have_gradient in ((0.0, True), (1.0, False)):
        train_step = TrainStep(
            build_network(setup, variant), setup.workload.get_splits().train, Recipe()
        )
        take_steps(train_step, [0.01], progress)
        assert (
            bool(train_step.get_optimizer_state()[-1]["momentum_buffer"].any())
            == heads_have_gradient
        )


@pytest.mark.parametrize("variant", ["auxiliary", "self_distillation", "label_smoothing"])
def test_every_variant_trains_inside_graph(variant):
    options = (*DETERMINISTIC, f"variants=[{variant}]")
    first, repeated = (
        run_tiny_study(*options, f"output_dir={name}")[-1] for name in ("outputs", "repeated")
    )
    assert first.run.numerics.cuda_graph and first.record.is_done
    assert are_tensors_equal(load_stored_weights(first), load_stored_weights(repeated, "repeated"))


@pytest.mark.parametrize(
    "overrides",
    [
        "model=lenet5 model.fast_paths=[channels_last]",  # worker processes
        "model=lenet5 variants=[baseline,hcl,simultaneous]",  # a closing phase captures again
        "model=hinton model.dropout=true",
        "model=hinton model.dropout=true mixup_alpha=0.2",  # no graph
        "model=resnet18",
        "model=mlp augment=false",
    ],
)
def test_workers_sharing_gpu_match_single_worker(overrides):
    options = (*DETERMINISTIC, "seeds=[0,1,2]", "train_size=1200", "batch_size=16")
    serial, parallel = (
        run_tiny_study(*options, *overrides.split(), "workers=1"),
        run_tiny_study(*options, *overrides.split(), "workers=4", "output_dir=parallel"),
    )
    assert len(serial) >= 6
    for serial_result, parallel_result in zip(serial, parallel, strict=True):
        assert are_tensors_equal(
            load_stored_weights(serial_result), load_stored_weights(parallel_result, "parallel")
        )


@pytest.mark.parametrize(
    ("overrides", "uses_graph"),
    [
        ("variants=[mutual_distillation]", True),
        ("variants=[contrastive]", True),
        ("class_weights=balanced label_smoothing=0.1", True),
        ("optimizer=adamw lr=1e-3", True),
        ("schedule=math.cos", True),
        ("optimizer=torch.optim.NAdam lr=1e-3", False),
        ("mixup_alpha=0.2 ema_decay=0.9 accumulation_steps=2", False),
    ],
)
def test_recipe_gives_same_weights_with_and_without_graph(overrides, uses_graph):
    options = (*DETERMINISTIC, "variants=[hcl]", *overrides.split())
    (default,), (eager,) = (
        run_tiny_study(*options),
        run_tiny_study(*options, "model.fast_paths=[channels_last]"),
    )
    assert are_tensors_equal(load_stored_weights(default), load_stored_weights(eager))
    setup = make_setup(*options)
    network, data = build_network(setup, default.variant), setup.workload.get_splits().train
    recipe = get_default_config(setup, default.variant).recipe
    assert TrainStep(network, data, recipe).uses_graph == uses_graph


def test_interleaved_search_resumes_to_same_weights(monkeypatch):
    options = (
        "device=cuda",
        "deterministic=true",
        "model=hinton",
        "model.dropout=true",
        "epochs=3",
    )
    expected = run_tiny_study(*options, "workers=1")
    run_interrupted_study(monkeypatch, 11, *options, "output_dir=resumed")
    assert len(list(Path("resumed").rglob("resume.pt"))) > 1
    resumed = run_tiny_study(*options, "output_dir=resumed")
    assert [r.record.history for r in resumed] == [r.record.history for r in expected]
