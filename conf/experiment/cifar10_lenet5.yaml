# @package _global_
defaults:
  - override /dataset: cifar10
  - override /model: lenet5
