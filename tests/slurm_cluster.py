"""A one-node Slurm cluster in a network namespace that has only the loopback interface."""

import os
import subprocess
import time
from contextlib import contextmanager

import psutil

TIMEOUT_SECONDS = 300
SLURM_CONFIG = """\
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
# A requeued job waits for its old credential to expire, which takes 120 s by default.
AuthInfo=socket={directory}/munge.socket,cred_expire=5
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SchedulerParameters=sched_interval=1
MpiDefault=none
# submitit ignores SIGTERM, so a job trains until the SIGKILL that follows KillWait seconds later.
KillWait=1
# Two jobs of conf/launcher/slurm.yaml fit the node, whatever the real hardware is.
SlurmdParameters=config_overrides
NodeName=localhost CPUs=8 RealMemory=65536
PartitionName=test Nodes=localhost Default=YES
"""
# This is PID 1 of its namespace: when it exits, the kernel kills every daemon and job.
INIT_SCRIPT = """\
set -e
hostname localhost
ip link set lo up
# Slurm resolves names with AI_ADDRCONFIG, which needs an IPv4 address other than 127.0.0.1.
ip address add 127.0.0.2/8 dev lo
mungekey --create --keyfile=munge.key
# --force accepts a socket in a directory that other users cannot read.
munged --force --socket="$PWD/munge.socket" --key-file="$PWD/munge.key" \\
    --pid-file="$PWD/munged.pid" --seed-file="$PWD/munged.seed" --log-file="$PWD/munged.log"
slurmctld -D >&2 &
slurmd -D >&2 &
echo started
read  # until the test closes stdin, or dies
"""


class SlurmCluster:
    """Runs commands in the namespaces of the process `init_pid`."""

    def __init__(self, init_pid, environment):
        self._prefix = ["nsenter", f"--target={init_pid}", "--net", "--pid", "--mount", "--uts"]
        self._environment = environment

    def start_command(self, *command):
        return subprocess.Popen(
            [*self._prefix, "--wd=.", *command],
            env=os.environ | self._environment,
            stdout=subprocess.PIPE,
            text=True,
        )

    def run_command(self, *command):
        """Return the stdout of `command`, which must succeed."""
        process = self.start_command(*command)
        output = process.communicate(timeout=TIMEOUT_SECONDS)[0]
        assert process.returncode == 0, command
        return output


@contextmanager
def start_cluster(directory):
    """Yield a `SlurmCluster` whose config, state and sockets are in `directory`. Needs root."""
    # Written first: without a config, every Slurm command looks up the controller in DNS.
    config_path = directory / "slurm.conf"
    config_path.write_text(SLURM_CONFIG.format(directory=directory))
    environment = {"SLURM_CONF": str(config_path)}
    unshare = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
    with psutil.Popen(
        [*unshare, "bash", "-c", INIT_SCRIPT],
        cwd=directory,
        env=os.environ | environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        assert process.stdout.readline() == "started\n", "Slurm did not start: see stderr"
        (init_process,) = process.children()
        cluster = SlurmCluster(init_process.pid, environment)
        wait_until(lambda: cluster.run_command("sinfo", "--noheader", "--format=%T") == "idle\n")
        yield cluster


def wait_until(predicate):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not predicate():
        assert time.monotonic() < deadline, f"Timed out after {TIMEOUT_SECONDS} s"
        time.sleep(0.1)
