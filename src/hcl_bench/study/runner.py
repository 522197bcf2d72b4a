"""The study driver that the command line, `compare` and `hcl_bench.run_study` all call."""

from collections.abc import Callable

from hcl_bench.console import log_message
from hcl_bench.data.samples import Source
from hcl_bench.settings.schema import Settings
from hcl_bench.storage.results import Result
from hcl_bench.study.comparison import Comparison
from hcl_bench.study.description import describe_plan
from hcl_bench.study.setup import Setup
from hcl_bench.training.hardware import choose_hardware, configured_torch


def run_study(
    settings: Settings,
    source: Source | None = None,
    *,
    command: str = "",
    slot: int = 0,
    start_time: float | None = None,
    on_plan: Callable[[Comparison], None] = lambda comparison: None,
) -> list[Result]:
    """Print the plan, call `on_plan`, and then run the study unless `settings.dry_run` is set."""
    hardware = choose_hardware(settings, slot)
    with configured_torch(settings, hardware):
        comparison = Comparison(Setup(settings, hardware, source), command, start_time)
        log_message(describe_plan(comparison))
        on_plan(comparison)
        return [] if settings.dry_run else comparison.carry_out()
