# @package _global_
model:
  name: lenet5
  _target_: hcl_bench.models.lenet5.LeNet5
  hidden_layers: auto
  fast_paths: [channels_last, cuda_graph]
  activation: relu  # or tanh
  pooling: max  # or average
branches:
  layers: [conv1, conv2]
recipes:
  tuned: {lr: 0.05, weight_decay: 5e-3, heads: {kind: slow}}
  paper: {weight_decay: 0, heads: {kind: plain}}
