# @package _global_
defaults:
  - override /dataset: mnist
  - override /model: lenet5
