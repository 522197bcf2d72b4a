# @package _global_
model:
  name: hinton
  _target_: hcl_bench.models.hinton.HintonNet
  hidden_layers: auto
  fast_paths: [channels_last, cuda_graph, bfloat16, winograd]
  pooling: [max, max, max]  # Hinton et al. have [max, average, average]
  dropout: false  # true adds their locally connected layer, with 50% dropout
recipes:
  tuned: {lr: 0.05, weight_decay: 3e-3, heads: {kind: plain}}
  paper:
    model: {divide_alpha: false}  # not a key of `model` above, where it would change every run id
    weight_decay: 0
    schedule: step
    heads: {kind: plain}
