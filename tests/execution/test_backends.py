"""Parallel training in worker processes, and recovery from their failures."""

import os
import signal
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import pytest
from support import (
    PINNED,
    TINY,
    TRAIN,
    block_last_epoch,
    read_report_csv,
    run_cli,
    run_tiny_study,
    unblock_last_epoch,
)

from hcl_bench.execution.backends import ProcessPoolBackend

pytestmark = pytest.mark.slow
TUNED = ("budget=quick", "epochs=2", "seeds=[0,1]", "max_trials=7", "gdv_samples=50")
TUNED += ("train_size=100", "probe_samples=0")
PARALLEL_STUDY = (*TINY, *PINNED, "model=mlp", "seeds=[0,1]", "workers=2")


def get_outcomes(results):
    return [(result.trial, result.record.history, result.measurement) for result in results]


def start_study(*arguments):
    """Start the CLI and return it with its workers once two runs have saved a checkpoint."""
    process = psutil.Popen([*TRAIN, *arguments], stdout=subprocess.PIPE, text=True)
    while len(list(Path().glob("outputs/runs/*/resume.pt"))) < 2:
        assert process.poll() is None
        time.sleep(0.005)
    return process, [child for child in process.children() if "popen_loky" in str(child.cmdline())]


def test_worker_count_changes_no_result_or_selection():
    serial, parallel = (run_tiny_study(*TUNED, f"workers={n}", f"output_dir={n}") for n in (1, 3))
    assert get_outcomes(serial) == get_outcomes(parallel)


def test_killed_worker_changes_no_result():
    arguments = (*PARALLEL_STUDY, *block_last_epoch())
    process, workers = start_study(*arguments)
    workers[0].kill()
    unblock_last_epoch()
    assert "A worker died" in process.communicate()[0]
    assert process.returncode == 0
    serial = run_cli(*arguments, "workers=1", "max_minutes=9", "output_dir=serial")
    assert (serial.returncode, serial.stderr) == (0, "")
    assert read_report_csv("runs").equals(read_report_csv("runs", "serial"))


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_workers_exit_with_parent_process(signal_number, monkeypatch):
    Path("scratch").mkdir()
    monkeypatch.setenv("TMPDIR", os.path.realpath("scratch"))
    process, workers = start_study(*PARALLEL_STUDY, "epochs=9999")
    process.send_signal(signal_number)
    process.communicate(timeout=60)  # also waits for the workers, which inherit its stdout
    assert len(workers) == 2
    assert not list(Path("scratch").glob("hcl_bench*"))


SCRIPT = """
import os
from hcl_bench import Method
from hcl_bench.cli.config import load_settings
from hcl_bench.study.comparison import Comparison
from hcl_bench.study.setup import Setup
from hcl_bench.training.hardware import choose_hardware

class CrashingMethod(Method):
    def loss(self, final, hidden, progress):
        if len(final.labels) > 2 and os.getppid() == SCRIPT_PID:
            os._exit(9)
        return final.cross_entropy

SCRIPT_PID = os.getpid()
settings = load_settings(*{}, methods={{"crashing": CrashingMethod}})
print([r.record.status for r in Comparison(Setup(settings, choose_hardware(settings))).carry_out()])
"""


def test_script_needs_no_main_guard_and_worker_crash_fails_only_its_run():
    Path("script.py").write_text(SCRIPT.format((*TINY, *PINNED, "workers=2")))
    output = subprocess.check_output([sys.executable, "script.py"], text=True)
    assert output.splitlines()[-1] == "['done', 'done', 'failed']"


def test_worker_is_reused_after_memory_growth(monkeypatch):
    def allocate_memory(directory, slot, threads, megabytes):
        np.ones(megabytes * 10**6, np.uint8)  # the allocator retains it for the next run
        time.sleep(1.1 if megabytes else 0)  # loky checks memory usage once per second
        return [os.getpid()]

    monkeypatch.setattr("hcl_bench.execution.backends._run_in_worker", allocate_memory)
    with closing(ProcessPoolBackend(None, size=1, threads=1)) as pool:
        pids = []
        for megabytes in (0, 400, 0):
            pool.submit_stack(megabytes)
            pids += pool.collect_results(None)
    assert pids == pids[:1] * 3
