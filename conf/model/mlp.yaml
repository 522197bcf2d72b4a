# @package _global_
model:
  name: mlp
  _target_: hcl_bench.models.mlp.MLP
  hidden_layers: auto
  fast_paths: [cuda_graph]
  widths: [300, 200, 200, 130]
branches:
  layers: [dense1]
batch_size: 256
recipes:
  tuned: {lr: 0.05, weight_decay: 2e-3, heads: {kind: slow}}
  paper: {weight_decay: 0, heads: {kind: plain}}
