"""Studies that are split over several invocations or machines."""

import shutil
from pathlib import Path

import pytest
from support import PINNED, run_tiny_study

from hcl_bench.report.building import Report
from hcl_bench.storage.study_store import read_results

pytestmark = pytest.mark.slow


def test_max_minutes_reports_complete_pairs_and_resumes(capsys):
    options = (*PINNED, "model=mlp")
    run_tiny_study(*options, "variants=[baseline]", "seeds=[0,1,2]")
    run_tiny_study(*options, "variants=[hcl]", "seeds=[0,1]")
    partial_results = run_tiny_study(*options, "seeds=[0,1,2]", "max_minutes=1e-6")
    assert "Stopped at max_minutes" in capsys.readouterr().out
    assert [result.run.seed for result in partial_results] == [0, 0, 1, 1]
    assert "has 2 of its 3 seeds so far" in Report(partial_results).notes[0]
    assert len(run_tiny_study(*options, "seeds=[0,1,2]", "max_minutes=9")) == 6


def test_max_minutes_interrupts_long_run():
    assert run_tiny_study(*PINNED, "epochs=999999", "max_minutes=0.05") == []


def test_stores_merge_by_copying_and_report_without_weights():
    for machine, seeds in (("a", "[0]"), ("b", "[1,2]")):
        run_tiny_study(*PINNED, "model=mlp", "epochs=20", f"seeds={seeds}", f"output_dir={machine}")
        shutil.copytree(machine, "both", dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.pt"))
    (answer,) = Report(list(read_results(Path("both")))).conclusions
    assert answer.test_result.difference.pairs == 3
