# @package _global_
defaults:
  - override /dataset: cifar100
  - override /model: lenet5
