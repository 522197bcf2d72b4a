# A smoke test that takes seconds per experiment. Its accuracies are not meaningful.
name: smoke
all:
  grid: {lr: [0.01, 0.03], lam: [0.3]}
  seeds: [0, 1]
  epochs: 2
  closing_epochs: 1
  train_size: 600
  test_size: 300
  gdv_samples: 200
  probe_samples: 300
by_model:
  hinton: {epochs: 1}
  resnet18: {grid: {lr: [0.01]}, seeds: [0], epochs: 1, train_size: 280, test_size: 200, probe_samples: 128}
