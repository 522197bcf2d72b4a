# @package _global_
defaults:
  - override /dataset: fmnist
  - override /model: hinton
