"""The command line, run in separate processes."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from fork_server import ForkedPython, run_python
from support import PINNED, TINY, TRAIN, find_last_report, read_report_csv, run_cli

TINY_MLP = (*TINY, "model=mlp", "threads=1")
TWELVE_EPOCHS = (*TINY_MLP, "epochs=12", "seeds=[0]")


def start_cli(*arguments):
    return ForkedPython(*TRAIN[1:], *arguments)


def interrupt_cli(signal_number, *arguments):
    """Send `signal_number` when one run is stored and another is training. Return the result."""
    command = start_cli(*arguments)
    while not (
        any(Path().glob("outputs/runs/*/record.json"))
        and any(Path().glob("outputs/runs/*/resume.pt"))
    ):
        assert command.process.is_alive()
        time.sleep(0.005)
    os.kill(command.process.pid, signal_number)
    return command.wait()


def read_runs_text(output_dir="outputs"):
    return (find_last_report(output_dir) / "runs.csv").read_text()


@pytest.fixture(scope="module")
def reference_study(tmp_path_factory):
    """The output directory and the result of an uninterrupted study in a new interpreter."""
    output_dir = tmp_path_factory.mktemp("reference_study")
    command = [*TRAIN, *TWELVE_EPOCHS, f"output_dir={output_dir}"]
    return output_dir, subprocess.run(command, capture_output=True, text=True)


def test_study_writes_its_report_and_a_clean_log(reference_study):
    output_dir, result = reference_study
    assert (result.returncode, result.stderr) == (0, "")
    assert "4 runs, 0 stored; 4 to train, in about" in result.stdout
    assert result.stdout.endswith("report.html\n")
    columns = "dataset,model,variant,lr,lam,seed,stage,status,epochs,val_acc,test_acc,run,"
    assert read_runs_text(output_dir).startswith(columns)
    runs = read_report_csv("runs", output_dir)
    assert (runs["test_acc"].isna() == (runs["stage"] == "search")).all()
    assert (
        list(read_report_csv("gdv", output_dir))[:6]
        == "dataset model variant seed layer gdv".split()
    )
    file_names = {path.name for path in find_last_report(output_dir).iterdir()}
    assert {"table.md", "table.csv", "table.tex", "gdv_digits.png", "gdv_digits.pdf"} <= file_names


def test_report_command_rebuilds_the_same_results(reference_study):
    output_dir, _ = reference_study
    first_report = find_last_report(output_dir)
    assert run_python("-m", "hcl_bench.report", output_dir).returncode == 0
    assert find_last_report(output_dir) != first_report
    for name in ("runs.csv", "gdv.csv", "table.md"):
        assert (find_last_report(output_dir) / name).read_bytes() == (
            first_report / name
        ).read_bytes()


def test_study_resumed_after_sigkill_equals_an_uninterrupted_study(reference_study):
    assert interrupt_cli(signal.SIGKILL, *TWELVE_EPOCHS).returncode == -signal.SIGKILL
    assert run_cli(*TWELVE_EPOCHS).returncode == 0
    assert read_runs_text() == read_runs_text(reference_study[0])
    assert "4 stored; nothing to train" in run_cli(*TWELVE_EPOCHS, "dry_run=true").stdout


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_sigint_and_sigterm_exit_without_a_traceback(signal_number):
    result = interrupt_cli(signal_number, *TWELVE_EPOCHS)
    output = result.stdout + result.stderr
    assert result.returncode == 128 + signal_number
    assert "Repeat the command" in output
    assert "Traceback" not in output


def test_concurrent_invocations_train_each_run_once(reference_study):
    outputs = [
        command.wait().stdout for command in [start_cli(*TWELVE_EPOCHS), start_cli(*TWELVE_EPOCHS)]
    ]
    assert "".join(outputs).count(": validation ") == 6
    reports = [path.read_text() for path in Path().glob("outputs/reports/*/runs.csv")]
    assert reports == [read_runs_text(reference_study[0])] * 2


@pytest.mark.figures
def test_sweep_records_a_diverged_run_and_selects_the_other_lr():
    result = run_cli(*TINY_MLP, "seeds=[0]", "-m", "lr=0.01,1e6", "lam=0.1,1")
    assert result.returncode == 0
    runs = read_report_csv("runs")
    baseline = runs[runs["variant"] == "baseline"]
    assert baseline[["lr", "status"]].to_numpy().tolist() == [[0.01, "done"], [1e6, "diverged"]]
    assert result.stdout.count("final baseline") == 2
    assert read_report_csv("table")["lr"].tolist() == [0.01, 0.01]
    assert (find_last_report() / "search_digits.png").exists()


def test_failed_job_is_reported_and_the_other_jobs_finish():
    result = run_cli("-m", *TINY_MLP, *PINNED, "batch_size=1,64,0", "whole_table1=true")
    page = (find_last_report() / "report.html").read_text("utf-8")
    assert result.returncode == 1
    assert read_report_csv("runs")["status"].tolist() == ["done", "done"]
    assert all(f"batch_size is {size}" in result.stdout for size in "10")
    assert page.count("<summary>Traceback</summary>") == 2


def test_no_usable_run_is_an_error():
    result = run_cli(*TINY_MLP, *PINNED, "lr=1e6")
    assert result.returncode == 1
    assert "Baseline has no usable run" in result.stdout


@pytest.mark.parametrize("launcher", [None, "joblib", "submitit_local"])
def test_sweep_job_equals_the_same_single_job(launcher, reference_study):
    if launcher:
        pytest.importorskip(f"hydra_plugins.hydra_{launcher.partition('_')[0]}_launcher")
    result = run_cli(
        *TWELVE_EPOCHS, "augment=true,false", "-m", *[f"launcher={launcher}"] * bool(launcher)
    )
    assert result.returncode == 0, result.stderr
    assert set(read_runs_text(reference_study[0]).splitlines()) < set(read_runs_text().splitlines())


def test_dry_run_estimates_the_sweep_cost_and_writes_nothing():
    result = run_cli("-m", *TINY_MLP, "epochs=1,2", "dry_run=true")
    assert "All 2 jobs: 16 runs, 0 stored; 16 to train, in about" in result.stdout
    assert not [path for path in Path("outputs").rglob("*") if path.is_file()]


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("lrr=1", "unknown setting lrr: did you mean lr?"),
        ("+lrr=1", "unknown setting lrr"),
        ("model=vgg", "model is vgg, but must be one of custom, hinton, hug"),
        ("+experiment=cifar", "experiment is cifar, but must be one of cifar100_hierarchical"),
        ("experiment=mnist_lenet5", "+experiment"),
        ("lr=0.1,0.2", "add -m"),
        ("lr", "lr"),
        ("output_dir=café (1)", "quote"),
    ],
)
def test_invalid_argument_prints_a_one_line_error(argument, message):
    result = run_cli(argument)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert message in result.stderr
    assert not list(Path().iterdir())


MODE_CONFLICT_ERROR = (
    "Only one of --run, --multirun, --cfg, --info and --shell_completion can be specified"
)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("-m lr=1,2 --cfg job", MODE_CONFLICT_ERROR),
        ("-m --shell-completion", MODE_CONFLICT_ERROR),
        ("--resolve", "The --resolve flag can only be used in conjunction with --cfg or --help"),
    ],
)
def test_conflicting_flags_print_a_one_line_error(flags, cause):
    result = run_cli(*flags.split())
    assert result.returncode == 2
    assert result.stderr == f"Error: {cause}\n"


def test_help_and_settings_need_neither_torch_nor_unicode(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    command = [sys.executable, "-X", "importtime", *TRAIN[1:]]
    for argument in ("+lrr=1", "--help"):
        result = subprocess.run([*command, argument], capture_output=True, text=True)
        assert "hydra" in result.stderr
        assert "torch" not in result.stderr
    assert "grid.SETTING" in result.stdout


def test_custom_experiment_loads_unless_a_builtin_shadows_it():
    Path("configs/experiment").mkdir(parents=True)
    Path("configs/experiment/custom.yaml").write_text("# @package _global_\nepochs: 77\n")
    assert (
        "epochs: 77"
        in run_cli("+experiment=custom", "--config-dir", "configs", "lr=1", "--cfg", "job").stdout
    )
    Path("configs/experiment/mnist_lenet5.yaml").touch()
    assert (
        "mnist_lenet5.yaml: a built-in config has this name"
        in run_cli("--config-dir=configs").stderr
    )


def test_misplaced_package_directive_is_rejected():
    Path("configs/experiment").mkdir(parents=True)
    Path("configs/experiment/late.yaml").write_text("---\n# @package _global_\nepochs: 7\n")
    assert (
        "`# @package` must come first" in run_cli("--config-dir=configs", "+experiment=late").stderr
    )


def test_narrow_resnet_trains_on_avx2(monkeypatch):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    narrow_resnet = ("model=resnet18", "model.width=4", "precision=float32", "search_only=true")
    subprocess.run([*TRAIN, *TINY, *PINNED, *narrow_resnet, "variants=[baseline]"], check=True)
