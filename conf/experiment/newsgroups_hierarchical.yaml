# @package _global_
defaults:
  - override /dataset: 20newsgroups
  - override /model: mlp

variants: [final_only, simultaneous, hidden_only]
protocol: paper
grid:
  lr: [0.01, 0.03, 0.1]
