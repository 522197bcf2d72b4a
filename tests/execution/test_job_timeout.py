from pathlib import Path

import pytest
from submitit.core.utils import UncompletedJobError
from support import PINNED, run_tiny_study

from hcl_bench.execution import executor


def test_last_submitit_timeout_stores_no_failed_run(monkeypatch):
    def raise_timeout(*_):
        raise UncompletedJobError("Job not requeued because: timed-out too many times.")

    monkeypatch.setattr(executor, "train_sessions", raise_timeout)
    with pytest.raises(UncompletedJobError):
        run_tiny_study(*PINNED, "model=mlp", "variants=[baseline]", "workers=1")
    assert not list(Path("outputs").rglob("record.json"))
