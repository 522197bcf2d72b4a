# @package _global_
defaults:
  - override /hydra/sweeper: optuna

hydra:
  sweeper:
    direction: maximize  # a job returns its validation score, and the plugin minimizes by default
    n_jobs: 1
