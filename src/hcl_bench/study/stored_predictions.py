"""Checking a model against runs that have no behavior probe, through their stored predictions."""

from collections.abc import Iterator

import torch

from hcl_bench.code_hashing import get_target_name
from hcl_bench.execution.workload import CPU, Workload
from hcl_bench.heads.network import to_class_logits
from hcl_bench.heads.tracing import get_main_tensor, use_eval_mode
from hcl_bench.inputs import call_model
from hcl_bench.storage.checkpoints import load_final_weights
from hcl_bench.storage.initial_weights import BACKBONE_PREFIX
from hcl_bench.storage.results import Result, collect_results
from hcl_bench.storage.run import ModelSpec
from hcl_bench.storage.serialization import CorruptFileError
from hcl_bench.storage.store import Store
from hcl_bench.storage.study_store import read_studies
from hcl_bench.training.generators import RunGenerators
from hcl_bench.training.hardware import Hardware
from hcl_bench.training.splits import make_split

SAMPLE_COUNT = 64
# Rounding, as in bfloat16, can swap classes whose logits differ by this fraction of their range.
MAX_LOGIT_GAP = 0.1
MAX_MISMATCH_FRACTION = 0.1


def contradicts_stored_predictions(workload: Workload, source: str | None) -> bool:
    """Return True if the model, with the weights of a run of revision `source`, predicts otherwise.

    This detects only an edit that changes many predictions. It skips Word2Vec inputs, which would
    have to be fitted.
    """
    store = Store(workload.settings.output_dir)
    for result in () if workload.dataset.uses_word2vec else _find_results(workload, store, source):
        try:
            weights = load_final_weights(store.get_run_directory(result.run.id)).network
        except CorruptFileError:  # also if they were deleted
            continue
        with RunGenerators(CPU, 0).activate():
            backbone = workload.trace_backbone(workload.build_backbone()).model
            try:
                backbone.load_state_dict(
                    {
                        name.removeprefix(BACKBONE_PREFIX): tensor
                        for name, tensor in weights.items()
                        if name.startswith(BACKBONE_PREFIX)
                    }
                )
            except RuntimeError:  # keys or shapes differ
                return True
            preprocessing, (*_, test_inputs) = workload.encoded
            test = make_split(test_inputs, preprocessing, Hardware(CPU))
            inputs, _ = next(test.iterate_batches(SAMPLE_COUNT))
            with use_eval_mode(backbone):
                logits = to_class_logits(get_main_tensor(call_model(backbone, inputs)))
        stored_classes = torch.from_numpy(result.get_classes()[1][: len(logits), None])
        lowest, highest = logits.aminmax(dim=1)
        gaps = highest - logits.gather(1, stored_classes)[:, 0]
        is_mismatch = gaps > MAX_LOGIT_GAP * (highest - lowest)
        return is_mismatch.float().mean().item() > MAX_MISMATCH_FRACTION
    return False


def _find_results(workload: Workload, store: Store, source: str | None) -> Iterator[Result]:
    """Yield the evaluated runs of revision `source` on the test inputs of `workload`."""
    model, dataset = workload.settings.model, workload.dataset
    target = get_target_name(model._target_)
    expected = ModelSpec(target=target, arguments=model.arguments, source=source)
    for study in read_studies(store.root):
        conditions = study.conditions
        if (conditions.dataset.fingerprint, conditions.model.target) == (
            dataset.fingerprint,
            target,
        ):
            for result in collect_results(study, store.read):
                data = result.run.data
                has_equal_inputs = (data.input_shape, data.spec) == (
                    dataset.input_shape,
                    dataset.spec,
                )
                if result.has_predictions and has_equal_inputs and result.run.model == expected:
                    yield result
