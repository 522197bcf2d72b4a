# @package _global_
model:
  arch: ???
  name: ${.arch}
  _target_: hcl_bench.models.zoo.huggingface_model
  pretrained: true
  hidden_layers: auto
  fast_paths: [bfloat16]
optimizer: adamw
batch_size: 32
recipes:
  fine_tuning: {adamw: {lr: 5e-5, weight_decay: 0.01}}
