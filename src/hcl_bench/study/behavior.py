"""Behavior probes: what a model or a method computes on a fixed batch, in float32 on the CPU.

A probe that raises an exception returns the quantities that it has, and leaves the error to the
runs: code may need a GPU in training mode. Stored probes are compared by quantity name, so a change
to how a quantity is computed must also change its name.
"""

import random
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from hcl_bench.errors import UserError
from hcl_bench.execution.task import TrialConfig
from hcl_bench.execution.workload import CPU, Workload
from hcl_bench.files import compute_digest
from hcl_bench.heads.tracing import Trace, get_main_tensor, use_eval_mode
from hcl_bench.inputs import Inputs, call_model
from hcl_bench.methods.supervised import SupervisedNetwork
from hcl_bench.settings.points import Point
from hcl_bench.storage.behavior_store import Behavior
from hcl_bench.study.variants import ResolvedVariant
from hcl_bench.training.generators import RunGenerators
from hcl_bench.training.hardware import Hardware
from hcl_bench.training.splits import make_split

BATCH_SIZE = 3  # with two samples, batch normalization returns only ±1
PROGRESS_VALUES = (0.0, 0.03, 0.11, 0.23, 0.37, 0.53, 0.71, 0.89, 1.0)
SKETCH_SIZE = 8
BUCKET_COUNT = 127  # a prime, so that buckets do not align with a tensor's axes


def probe_model(workload: Workload, trace: Trace, perturbation: float = 0.0) -> Behavior:
    """Summarize the initial weights, the outputs in both modes, and the gradients.

    `perturbation` is the relative size of noise on the weights, which simulates rounding.
    """
    model, behavior = trace.model, {}
    with suppress(Exception), _isolate_state(model, perturbation):
        behavior["initial weights"] = _compute_sketch(model.parameters())
        inputs = _get_batch(workload)
        with use_eval_mode(model):
            logits = get_main_tensor(call_model(model, inputs))
        behavior["outputs in eval mode"] = _compute_sketch([logits])
        model.train()
        logits = get_main_tensor(call_model(model, inputs))
        behavior["outputs in train mode"] = _compute_sketch([logits])
        behavior["buffers"] = _compute_sketch(b for b in model.buffers() if b.is_floating_point())
        loss = (logits * _draw_uniform(logits.shape, seed=1)).sum()
        behavior["gradients"] = _compute_sketch(_compute_gradients(loss, model.parameters()))
    return behavior


def probe_method(variant: ResolvedVariant, trace: Trace, perturbation: float = 0.0) -> Behavior:
    """Summarize the method at its defaults and at every value of every axis of `variant`."""
    behavior = {
        f"defaults/{name}": [float(field.default)]
        for name, field in variant.method.model_fields.items()
        if isinstance(field.default, int | float)
    }
    for key, config in _list_distinct_configs(variant).items():
        with suppress(Exception):
            for name, values in _probe_config(config, trace, perturbation):
                behavior[f"{name}/{key}"] = values
    return behavior


def _list_distinct_configs(variant: ResolvedVariant) -> dict[str, TrialConfig]:
    fields = variant.method.model_fields
    # Every study probes the defaults, so studies with different axes have a common quantity.
    defaults = {name: field.default for name, field in fields.items() if not field.is_required()}
    changes = [{name: value} for name, values in variant.axes.items() for value in values]
    configs = {}
    for change in (defaults, {}, *changes):
        with suppress(UserError):  # a default may be invalid for these heads
            config = variant.get_config(Point(variant.space.center | change))
            hyperparameters = config.method.model_dump(exclude_defaults=True)
            heads = [(head.layer, head.target, head.kind, head.parents) for head in config.heads]
            configs[compute_digest([repr(hyperparameters), heads], 8)] = config
    return configs


def _probe_config(
    config: TrialConfig, trace: Trace, perturbation: float
) -> Iterator[tuple[str, list[float]]]:
    with _seed_generators():
        network = SupervisedNetwork(trace, config.heads, config.method)
        network.initialize_state(BATCH_SIZE)
    yield "head learning rates", [float(getattr(h, "lr_scale", 1)) for h in network.classifiers]
    with (
        _isolate_state(network.classifiers, perturbation),
        _stub_backbone(network, trace) as leaves,
    ):
        logits = network(leaves[0])
        view_count = config.method.view_count
        indices = torch.arange(BATCH_SIZE).repeat(view_count)
        labels = indices * 7 % trace.count_classes()
        compute_loss = partial(
            network.compute_loss, sample_indices=indices, has_views=view_count > 1
        )
        losses = torch.stack(
            [compute_loss(logits, labels, p)[0] for p in torch.tensor(PROGRESS_VALUES)]
        )
        weights = [weight for weight in network.parameters() if weight.requires_grad]
        gradients = _compute_gradients(losses.sum(), [*leaves, *weights])
    yield "losses", losses.detach().nan_to_num().tolist()
    yield "feature gradients", _compute_sketch(gradients[: len(leaves)])
    yield "weight gradients", _compute_sketch(gradients[len(leaves) :])


@contextmanager
def _stub_backbone(network: SupervisedNetwork, trace: Trace) -> Iterator[list[Tensor]]:
    """Make the backbone return its input, and each hooked layer return a fixed tensor.

    A method's probe then costs nothing in the backbone. Yield the input and the layers' outputs.
    """
    backbone, row_count = network.backbone, BATCH_SIZE * network.method.view_count
    leaves = [4 * _draw_uniform((row_count, trace.get_output_width()))]
    modules = []
    with ExitStack() as stack:
        for layer_name, module_name in network.feature_hooks.hooked_modules.items():
            layer = trace.get_layer(layer_name)
            features = 2 * _draw_uniform((row_count, *layer.shape), seed=len(leaves))
            leaves.append(features.movedim(0, layer.batch_axis))
            modules.append(backbone.get_submodule(module_name))
            stack.enter_context(patch.object(modules[-1], "forward", lambda features: features))
        stack.enter_context(
            patch.object(backbone, "forward", partial(_call_stubs, modules, leaves[1:]))
        )
        yield [leaf.requires_grad_() for leaf in leaves]


def _call_stubs(modules: list[nn.Module], features: list[Tensor], logits: Tensor) -> Tensor:
    # The logits depend on each hook's result, so its gradient scale reaches the features.
    outputs = [module(x) for module, x in zip(modules, features, strict=True)]
    return logits * (1 + sum(output.mean() for output in outputs))


def _get_batch(workload: Workload) -> Inputs:
    """Return synthetic inputs if their shape is fixed, which needs no fitted preprocessing."""
    if shape := workload.dataset.input_shape:
        return 2 * _draw_uniform((BATCH_SIZE, *shape))
    preprocessing, (train_inputs, *_) = workload.encoded
    train = make_split(train_inputs, preprocessing, Hardware(CPU))
    return next(train.iterate_batches(BATCH_SIZE))[0]


@contextmanager
def _seed_generators() -> Iterator[None]:
    """Seed the global generators of torch, NumPy and Python, and restore them on exit."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(0)
    np.random.seed(0)
    try:
        with RunGenerators(CPU, 0).activate():
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def _isolate_state(model: nn.Module, perturbation: float) -> Iterator[None]:
    """Restore the modes and tensors of `model` on exit: runs may share its frozen modules."""
    modes = [(module, module.training) for module in model.modules()]
    buffers = [(module, dict(module._buffers)) for module in model.modules()]
    contents = [(tensor, tensor.data) for tensor in (*model.parameters(), *model.buffers())]
    try:
        for buffer in model.buffers():
            buffer.data = buffer.data.clone()
        for index, weight in enumerate(model.parameters() if perturbation else ()):
            factors = 1 + perturbation * _draw_uniform(weight.shape, seed=index)
            weight.data = (weight.data * factors).to(weight.dtype)
        with _seed_generators(), torch.enable_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training
        for module, named_buffers in buffers:  # `forward` may have assigned new tensors
            module._buffers.update(named_buffers)
        for tensor, data in contents:
            tensor.data = data


def _compute_gradients(loss: Tensor, tensors: Iterable[Tensor]) -> tuple[Tensor | None, ...]:
    """Return gradients without writing any `grad` attribute. An unused tensor gets None."""
    return torch.autograd.grad(loss, [t for t in tensors if t.requires_grad], allow_unused=True)


def _compute_sketch(tensors: Iterable[Tensor | None]) -> list[float]:
    """Return a fixed random projection of `tensors`, which roughly preserves relative distances."""
    sketch = torch.zeros(SKETCH_SIZE, dtype=torch.float64)
    for index, tensor in enumerate(tensors):
        if tensor is not None:
            values = tensor.detach().to_dense().float().reshape(-1)
            buckets = pad(values, (0, -len(values) % BUCKET_COUNT)).view(-1, BUCKET_COUNT).sum(0)
            projection = _draw_uniform((SKETCH_SIZE, BUCKET_COUNT), seed=index)
            sketch += projection.double() @ buckets.nan_to_num(0, 0, 0).double()
    return sketch.tolist()


def _draw_uniform(shape: tuple[int, ...], seed: int = 0) -> Tensor:
    """Return values in [−1, 1) that are equal on every CPU."""
    return 2 * torch.rand(shape, generator=torch.Generator().manual_seed(seed)) - 1
