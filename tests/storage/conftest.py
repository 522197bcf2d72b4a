import pytest

from hcl_bench.training.train_step import TrainStep


@pytest.fixture
def forbid_training(monkeypatch):
    """Return a function after whose call any training in this process fails the test.

    pytest.fail raises a BaseException, so the executor cannot record it as a failed run.
    """

    def fail_test(*args, **kwargs):
        pytest.fail("training started")

    return lambda: monkeypatch.setattr(TrainStep, "__init__", fail_test)
