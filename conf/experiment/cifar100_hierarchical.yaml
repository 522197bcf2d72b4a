# @package _global_
defaults:
  - override /dataset: cifar100
  - override /model: lenet5

variants: [baseline, hcl, simultaneous, coarse_to_fine]
