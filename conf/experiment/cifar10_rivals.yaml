# @package _global_
defaults:
  - override /dataset: cifar10
  - override /model: lenet5

variants: [baseline, hcl, hcl_decay, dsn, auxiliary, self_distillation, label_smoothing, placebo]
