"""Does supervising a network's hidden layers make it better?"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hcl_bench.api import analyze, compare, run_study
    from hcl_bench.evaluation.gdv import gdv
    from hcl_bench.inference import load_run
    from hcl_bench.methods.attach import attach_heads
    from hcl_bench.methods.method import Method
    from hcl_bench.statistics.prediction_comparison import compare_predictions

__all__ = [
    "Method",
    "analyze",
    "attach_heads",
    "compare",
    "compare_predictions",
    "gdv",
    "load_run",
    "run_study",
]
__version__ = "0.3.0"

# Imported on first use: torch takes seconds to load, and `--help` should not wait for it.
_MODULES = {
    "Method": "methods.method",
    "analyze": "api",
    "compare": "api",
    "compare_predictions": "statistics.prediction_comparison",
    "run_study": "api",
    "attach_heads": "methods.attach",
    "gdv": "evaluation.gdv",
    "load_run": "inference",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
