# @package _global_
model:
  arch: ???
  name: ${.arch}
  _target_: hcl_bench.models.zoo.timm_model
  pretrained: true
  hidden_layers: auto
  fast_paths: [channels_last, bfloat16]
dataset:
  channels: ${oc.select:model.in_chans,3}
batch_size: 32
recipes:
  tuned: {heads: {kind: pooled}}
  paper: {heads: {kind: pooled}}
