# @package _global_
model:
  arch: ???
  name: torchvision.${.arch}
  _target_: hcl_bench.models.zoo.torchvision_model
  hidden_layers: auto
  fast_paths: [channels_last, bfloat16]
dataset:
  channels: 3
