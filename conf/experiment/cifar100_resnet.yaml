# @package _global_
defaults:
  - override /dataset: cifar100
  - override /model: resnet18
