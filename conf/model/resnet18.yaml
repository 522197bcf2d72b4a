# @package _global_
model:
  name: resnet18
  _target_: hcl_bench.models.resnet18.ResNet18
  hidden_layers: auto
  fast_paths: [channels_last, cuda_graph, bfloat16, winograd]
  width: 64
  init: null  # null is the protocol's default; or he, zero_residual, uniform
branches:
  layers: [block4, block6]
recipes:
  tuned:
    model: {init: uniform}
    lr: 0.1
    weight_decay: 2.5e-3
    weight_decay_epochs: 6  # for other lengths, weight_decay scales with 1 / √epochs
    warm_up: 0.2
    heads: {kind: slow}
  paper: {model: {init: he}, lr: 0.025, weight_decay: 1e-4, schedule: step}
