# @package _global_
defaults:
  - override /hydra/launcher: submitit_slurm

hydra:
  launcher:
    gpus_per_node: 1
    cpus_per_task: 4
    mem_gb: 32
    timeout_min: 1440
    max_num_timeout: 30  # a preempted or timed-out job is requeued, and resumes
