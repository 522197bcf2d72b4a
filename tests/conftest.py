import os
from pathlib import Path

import pytest
import speedups

# Before torch is imported. Tiny models gain nothing from more threads, and xdist fills the cores.
os.environ["OMP_NUM_THREADS"] = "1"
speedups.cache_hydra_configs()

import torch  # noqa: E402

TESTS = Path(__file__).parent
# Markers for whole files or directories. A single test takes a decorator.
MARKED_PATHS = {
    "figures": ["report"],
    "slow": [
        *("api", "cli", "report", "storage", "study", "test_benchmark.py", "test_published.py"),
        *("data/test_misreads.py", "data/test_text.py", "methods/test_builtin_methods.py"),
        *("statistics/test_paired_difference.py", "training/test_bfloat16.py"),
    ],
}


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch, request):
    """Give each test an empty working directory and data directory, and a fixed torch seed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HCL_DATA_DIR", str(tmp_path / "data"))
    torch.manual_seed(0)
    if not request.node.get_closest_marker("figures"):
        speedups.skip_figures(monkeypatch.setattr)


def pytest_itemcollected(item):
    for marker, paths in MARKED_PATHS.items():
        if any(item.path.is_relative_to(TESTS / path) for path in paths):
            item.add_marker(marker)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
