"""The stream backend's scheduling, on mock streams. tests/training/test_cuda.py has real ones."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import are_tensors_equal, load_stored_weights, run_interrupted_study, run_tiny_study

from hcl_bench.execution import cuda_streams
from hcl_bench.execution.coroutines import Resume
from hcl_bench.execution.cuda_streams import CudaStreamBackend, StreamScheduler
from hcl_bench.report.frames import build_comparison_frame
from hcl_bench.report.rows import group_rows
from hcl_bench.study.comparison import Comparison

OPTIONS = ("model=mlp", "model.widths=[8,8]", "stack_trials=false", "workers=1", "epochs=3")


@pytest.fixture(autouse=True)
def streams(monkeypatch):
    streams = [SimpleNamespace(query=lambda: True, synchronize=lambda: None) for _ in range(3)]
    monkeypatch.setattr(cuda_streams, "_get_stream", lambda device, index: streams[index])
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: None)
    monkeypatch.setattr(torch.cuda, "set_stream", lambda stream: None)
    return streams


def test_coroutine_waits_for_its_stream_while_others_advance(streams):
    def wait_and_return(value):
        yield Resume.AFTER_ENQUEUED_WORK
        return value

    scheduler = StreamScheduler(torch.device("cpu"))
    scheduler.start_coroutine(0, wait_and_return("first"))
    scheduler.start_coroutine(1, wait_and_return("second"))
    streams[0].query = lambda: False
    assert scheduler.collect_finished(timeout=60) == {1: "second"}
    assert scheduler.collect_finished(timeout=0.01) == {}
    streams[0].query = lambda: True
    assert scheduler.collect_finished(timeout=60) == {0: "first"}


def test_interrupted_interleaved_study_resumes_to_serial_weights(monkeypatch):
    expected = run_tiny_study(*OPTIONS)
    monkeypatch.setattr(Comparison, "_create_backend", lambda c: CudaStreamBackend(c.executor, 3))
    run_interrupted_study(monkeypatch, 4, *OPTIONS, "output_dir=resumed")
    assert len(list(Path("resumed").rglob("resume.pt"))) == 3
    resumed = run_tiny_study(*OPTIONS, "output_dir=resumed")
    assert [r.record.history for r in resumed] == [r.record.history for r in expected]
    assert are_tensors_equal(
        load_stored_weights(resumed[-1], "resumed"), load_stored_weights(expected[-1])
    )


def test_report_has_no_training_time_for_interleaved_runs(monkeypatch):
    def read_train_seconds(output_dir):
        results = run_tiny_study(*OPTIONS, f"output_dir={output_dir}")
        return build_comparison_frame(group_rows(results), False)["train_seconds"]

    assert (read_train_seconds("serial") > 0).tolist() == [True, True]
    monkeypatch.setattr(Comparison, "_create_backend", lambda c: CudaStreamBackend(c.executor, 3))
    assert read_train_seconds("interleaved").isna().all()
