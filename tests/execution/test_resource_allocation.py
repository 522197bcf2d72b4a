import pytest
import torch
from support import PINNED, make_setup

from hcl_bench.execution import resource_allocation
from hcl_bench.study.comparison import Comparison


@pytest.mark.parametrize(
    ("overrides", "gigabytes", "expected"),
    [
        ("seeds=[0] variants=[hcl]", 64, (1, 16)),
        ("seeds=[0,1]", 64, (4, 4)),
        ("seeds=[0,1,2,3,4,5,6,7,8]", 64, (16, 1)),
        ("seeds=[0,1,2,3,4,5,6,7,8]", 2, (2, 8)),
        ("seeds=[0,1] workers=2", 64, (2, 4)),
        ("seeds=[0,1] threads=2", 64, (1, 2)),
    ],
)
def test_auto_allocation_fits_run_count_cores_and_memory(
    overrides, gigabytes, expected, monkeypatch
):
    monkeypatch.setattr(resource_allocation, "get_memory_limit", lambda: gigabytes * 1e9)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 16)
    monkeypatch.setattr(resource_allocation.loky, "cpu_count", lambda: 16)
    assert Comparison(
        make_setup(*PINNED, *overrides.split())
    ).resources == resource_allocation.ResourceAllocation(*expected)


@pytest.mark.parametrize(
    ("membership", "limit_file"),
    [("0::/job/step", "job/memory.max"), ("4:memory:/job/step", "memory/memory.limit_in_bytes")],
)
def test_memory_limit_is_that_of_the_cgroup(membership, limit_file, tmp_path, monkeypatch):
    files = {"cgroup": membership, "job/step/memory.max": "max", limit_file: "1000000"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(resource_allocation, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resource_allocation, "PROCESS_CGROUPS", tmp_path / "cgroup")
    assert resource_allocation.get_memory_limit() == 1_000_000
