# Sized for a CPU. The grids of λ apply when lr is given.
name: quick
all:
  grid: {lam: [0.3, 1, 3]}
  seeds: [0, 1, 2, 3, 4]
  epochs: 30
  closing_epochs: 5
  gdv_samples: 2000
  probe_samples: 4000
by_protocol:
  paper: {patience: 10}
by_model:
  hinton: {grid: {lam: [0.03, 0.1, 0.3]}, seeds: [0, 1, 2], epochs: 12, closing_epochs: 2}
  resnet18: {grid: {lam: [0.1, 1]}, seeds: [0, 1, 2], epochs: 6, closing_epochs: 1}
by_dataset:
  digits: {grid: {lam: [0.1, 0.3]}, seeds: [0, 1, 2, 3], epochs: 15}
  20newsgroups: {patience: null}
