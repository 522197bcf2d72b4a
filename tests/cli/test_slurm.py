"""`launcher=slurm` on a one-node Slurm. Needs root, and Debian's slurm-wlm, munge and iproute2."""

import os
from pathlib import Path

import pytest
from slurm_cluster import TIMEOUT_SECONDS, start_cluster, wait_until
from support import PINNED, TINY, TRAIN, are_tensors_equal, find_last_report, run_cli

from hcl_bench.storage.checkpoints import load_final_weights

pytestmark = pytest.mark.skipif(
    os.environ.get("HCL_TEST_SLURM") != "1", reason="needs HCL_TEST_SLURM=1"
)

# Two runs, one for each job, that are still training when the requeue takes effect.
STUDY = (*TINY, *PINNED, "model=mlp", "model.widths=[16,16]", "epochs=1000", "workers=1")
SWEEP = ("-m", "launcher=slurm", "hydra.launcher.gpus_per_node=0", "job=range(2)")
REQUEUE_COMMANDS = {
    "scontrol": ("scontrol", "requeue"),
    # Slurm sends SIGUSR2 shortly before timeout_min, and submitit then requeues its own job.
    "sigusr2": ("scancel", "--signal=USR2"),
}


@pytest.fixture
def cluster(tmp_path_factory):
    with start_cluster(tmp_path_factory.mktemp("slurm")) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def local_output_dir(tmp_path_factory):
    output_dir = tmp_path_factory.mktemp("local")
    result = run_cli(*STUDY, f"output_dir={output_dir}")
    assert result.returncode == 0, result.stderr
    return output_dir


@pytest.mark.parametrize("trigger", REQUEUE_COMMANDS)
def test_study_with_a_requeued_job_equals_a_local_study(trigger, cluster, local_output_dir):
    sweep = cluster.start_command(*TRAIN, *STUDY, *SWEEP)

    def are_both_jobs_training():
        assert sweep.poll() is None, sweep.stdout.read()
        return len(list(Path().glob("outputs/runs/*/resume.pt"))) == 2

    wait_until(are_both_jobs_training)
    cluster.run_command(*REQUEUE_COMMANDS[trigger], "1_0")  # task 0 of the cluster's first array
    output = sweep.communicate(timeout=TIMEOUT_SECONDS)[0]
    assert sweep.returncode == 0, output

    report = find_last_report()
    logs = [path.read_text() for path in sorted(report.glob(".submitit/*/*.out"))]
    assert [log.count("Starting with JobEnvironment") for log in logs] == [2, 1]
    assert "".join(logs).count("Resuming ") == 1
    assert "".join(logs).count(": validation ") == 2
    expected_csv = (find_last_report(local_output_dir) / "runs.csv").read_text()
    assert (report / "runs.csv").read_text() == expected_csv
    run_directories = [path.parent for path in local_output_dir.glob("runs/*/weights.pt")]
    assert len(run_directories) == 2
    for directory in run_directories:
        actual_weights = load_final_weights(Path("outputs/runs", directory.name)).network
        assert are_tensors_equal(actual_weights, load_final_weights(directory).network)
