# @package _global_
# Simulates a Slurm sweep on one machine. All jobs run concurrently, hence one thread each.
defaults:
  - override /hydra/launcher: submitit_local

threads: 1
hydra:
  launcher:
    gpus_per_node: 0  # 1 makes the GPU visible to the jobs
    timeout_min: 1440
