# @package _global_
defaults:
  - override /hydra/launcher: ray

hydra:
  launcher:
    ray:
      init:
        address: null  # a local instance; set a cluster's address to use that
        object_store_memory: null  # a running cluster rejects the plugin's default
        include_dashboard: false
      remote:
        num_cpus: 1  # also the job's thread count
        num_gpus: 0
        # Without it, a job with num_gpus=0 sees every GPU. A worker reads it before the job
        # starts, so hydra.job.env_set would be too late.
        runtime_env:
          env_vars: {RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO: "1"}
