import errno
import tempfile

import numpy as np
import pytest
from support import make_setup

from hcl_bench.errors import UserError
from hcl_bench.execution import shared_memory
from hcl_bench.execution.shared_memory import read_shared_object, share_object


def test_shared_object_stores_one_copy_of_data():
    workload = make_setup("train_size=1000").workload
    with share_object(workload) as directory:
        inputs = read_shared_object(directory).get_splits().train.inputs
        assert np.array_equal(inputs, workload.dataset.train.inputs)
        assert (directory / "arrays").stat().st_size < 1.3 * 1100 * 32 * 32
        assert (directory / "object").stat().st_size < 50_000


def test_data_of_a_killed_study_is_deleted_and_that_of_a_running_one_is_not(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (tmp_path / "hcl_bench-killed").mkdir()
    (tmp_path / "hcl_bench-killed/arrays").touch()
    with share_object(1) as first, share_object(2) as second:
        assert set(tmp_path.iterdir()) == {first, second}
    assert not list(tmp_path.iterdir())


def test_full_temporary_directory_is_named(monkeypatch):
    def fail_to_write(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(shared_memory, "_write_object", fail_to_write)
    with pytest.raises(UserError, match=r"No space left on device\. Set TMPDIR"), share_object(1):
        pass
