"""Launchers and sweepers: submitit runs locally, and Ray and Optuna are mocks."""

import json
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest
from hydra.errors import MissingConfigException
from support import (
    PINNED,
    TINY,
    TRAIN,
    block_last_epoch,
    read_report_csv,
    run_cli,
    unblock_last_epoch,
)

from hcl_bench.cli.arguments import translate_hydra_error

SWEEP = (*TINY, *PINNED, "model=mlp", "-m", "launcher=submitit_local")


def start_sweep(*arguments):
    """Start a sweep with SIGINT ignored, as a shell's `&` does, and wait until two jobs train.

    Return the sweep's process and the jobs' processes.
    """
    command = ["sh", "-c", 'trap "" INT; exec "$@"', "sh", *TRAIN, *SWEEP, *arguments]
    process = psutil.Popen(command, stdout=subprocess.PIPE, text=True)
    while len(list(Path().glob("outputs/runs/*/resume.pt"))) < 2:
        assert process.poll() is None
        time.sleep(0.01)
    children = process.children(recursive=True)
    return process, [c for c in children if "submitit.core._submit" in c.cmdline()]


def test_sigterm_cancels_the_submitted_jobs():
    process, jobs = start_sweep("epochs=9998,9999")
    process.send_signal(signal.SIGTERM)
    running_jobs = psutil.wait_procs(jobs, timeout=60)[1]
    for job in running_jobs:
        job.kill()
    assert (len(jobs), running_jobs) == (2, [])
    assert "Cancelled jobs" in process.communicate()[0]


def test_killed_job_does_not_stop_the_other_jobs():
    process, jobs = start_sweep(*block_last_epoch(), "momentum=0.8,0.9", "variants=[hcl]")
    min(jobs, key=lambda job: job.pid).kill()
    unblock_last_epoch()
    output = process.communicate()[0]
    assert read_report_csv("runs")["status"].tolist() == ["done"]
    assert output.count("stopped before it finished") == 1
    logs = re.findall(r"Submitted job \d+, whose log is (.*)", output)
    assert [Path(log).exists() for log in logs] == [True, True]
    assert output.count("started: 1 runs, 0 stored; 1 to train, in about") == 2


def test_job_sweep_trains_each_run_of_a_study_once():
    assert run_cli(*SWEEP, "job=range(2)", "seeds=[0,1,2]").returncode == 0
    logs = "".join(path.read_text() for path in Path().glob("outputs/reports/*/.submitit/*/*.out"))
    assert logs.count(": validation ") == len(read_report_csv("runs")) == 6


@pytest.fixture
def mock_plugins():
    """`python -m` imports from the working directory first, so the mocks shadow real packages."""
    shutil.copytree(Path(__file__).with_name("mock_plugins"), Path.cwd(), dirs_exist_ok=True)


@pytest.mark.parametrize("address", [None, "mock-cluster"])
def test_ray_init_gets_no_object_store_size_dashboard_or_usage_stats(
    address, mock_plugins, monkeypatch
):
    monkeypatch.delenv("RAY_USAGE_STATS_ENABLED", raising=False)
    overrides = [f"hydra.launcher.ray.init.address={address}"] if address else []
    result = run_cli(*TINY, *PINNED, "model=mlp", "-m", "launcher=ray", *overrides)
    assert result.returncode == 0, result.stderr
    assert json.loads(Path("ray_init.json").read_text()) == {
        "address": address,
        "object_store_memory": None,
        "include_dashboard": False,
        "usage_stats": "0",
    }
    assert read_report_csv("runs")["status"].tolist() == ["done", "done"]


def test_optuna_selects_the_job_with_the_highest_validation_accuracy(mock_plugins):
    overrides = ("model=mlp", "variants=[hcl]", "lam=0.3", "seeds=[0]", "epochs=10")
    result = run_cli(*TINY, *overrides, "-m", "sweeper=optuna", "lr=1e-9,0.1")
    assert result.returncode == 0, result.stderr
    accuracies = read_report_csv("runs").set_index("lr")["val_acc"]
    assert accuracies[0.1] > accuracies.min()
    best_trial = json.loads(Path("best_trial.json").read_text())
    assert best_trial == {"lr": 0.1, "value": pytest.approx(accuracies[0.1], abs=0.01)}


def test_long_study_suggests_valid_cheaper_commands():
    overrides = ("budget=paper", "protocol=tuned", "budget.all.epochs=9999999", "dry_run=true")
    overrides += ("model=mlp", "dataset.image_size=4")
    commands = re.findall(
        r"  # (.*): .*\n  python -m hcl_bench.train (.*)", run_cli(*overrides).stdout
    )
    assert len(commands) >= 2
    plan = run_cli(*commands[-1][1].replace("'", "").split(), "dry_run=true").stdout
    assert "6 runs, 0 stored" in plan


@pytest.mark.parametrize(
    ("plugin", "install_command"),
    [
        ("launcher/submitit_slurm", 'pip install ".[submitit]"'),
        ("launcher/ray", 'pip install ".[ray]" && pip install --no-deps hydra-ray-launcher'),
        ("sweeper/optuna", 'pip install ".[optuna]"'),
    ],
)
def test_missing_plugin_error_names_its_install_command(plugin, install_command):
    error = MissingConfigException(f"In 'hydra/config': Could not find 'hydra/{plugin}'")
    assert str(translate_hydra_error(error)).endswith(f"needs an extra: {install_command}")
