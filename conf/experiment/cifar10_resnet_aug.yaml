# @package _global_
defaults:
  - override /dataset: cifar10
  - override /model: resnet18

augment: true
