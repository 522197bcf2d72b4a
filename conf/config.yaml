# `python -m hcl_bench.train --help` explains every setting.
defaults:
  - _self_
  - dataset: digits
  - model: lenet5
  - budget: standard
  - launcher: null
  - sweeper: null
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none

protocol: null  # tuned, unless the budget is paper
# The defaults of each protocol, which model files extend. A log-scale axis starts at the value here.
recipes:
  tuned:
    log_scale_axes: [lr, weight_decay]
    search_scope: per_seed
    lr: 0.05
    weight_decay: 5e-4
    decay_biases_and_norms: true
    schedule: cosine
    warm_up: 0.05
    warm_up_steps: 100
    clip_norm: 2
    decay_after_warm_up: true
    epoch_tolerance: 3  # the best of many noisy epochs is often 2 standard errors above the rest
    heads: {kind: auto}
  paper:
    log_scale_axes: [lr]
    search_scope: per_seed
    lr: 0.01
    weight_decay: 5e-4
    decay_biases_and_norms: true
    schedule: constant
    warm_up: 0.05
    warm_up_steps: 0
    clip_norm: null
    decay_after_warm_up: false
    epoch_tolerance: 0
    heads: {kind: auto}
  # These override the protocol's defaults, where they apply.
  adamw: {lr: 1e-3, weight_decay: 0.05, weight_decay_epochs: null, decay_biases_and_norms: false}
  fine_tuning:
    sgd: {lr: 0.005}
    adamw: {lr: 2e-4}

variants: [baseline, hcl]
reference: null
margin: null
# The registry of variants: studies, attach_heads and the report all read it.
# With no _target_, a variant is Hierarchical if it has alpha, HCL if it has targets, else Baseline.
variant:
  baseline: {_title_: Baseline}
  hcl: {_title_: HCL, layers: "${heads.layers}", targets: [fine]}
  hcl_decay: {_title_: "HCL, falling λ", _target_: hcl_bench.methods.hcl_decay.DecayingHCL}
  dsn: {_title_: DSN, _target_: hcl_bench.methods.dsn.DeeplySupervised}
  auxiliary: {_title_: Auxiliary classifiers, _target_: hcl_bench.methods.auxiliary.Auxiliary, layers: thirds}
  self_distillation: {_title_: Self-distillation, _target_: hcl_bench.methods.self_distillation.SelfDistillation}
  mutual_distillation: {_title_: Mutual distillation, _target_: hcl_bench.methods.mutual_distillation.MutualDistillation, layers: thirds}
  contrastive: {_title_: Contrastive, _target_: hcl_bench.methods.contrastive.Contrastive}
  label_smoothing: {_title_: Label smoothing, _target_: hcl_bench.methods.label_smoothing.LabelSmoothing, targets: [], control: true}
  placebo: {_title_: Placebo head, layers: last, targets: [fine], control: true}
  equal_compute: {_title_: Equal compute, control: true, match_compute: true}
  coarse_to_fine: {_title_: Coarse to fine, layers: "${heads.layers}", targets: [coarse, fine]}
  simultaneous:
    _title_: Simultaneous
    _target_: hcl_bench.methods.hierarchical.Hierarchical
    layers: ${branches.layers}
    targets: [coarse]
    alpha: null  # branches.alpha
  final_only: {_title_: Final only, layers: "${branches.layers}", targets: [coarse], alpha: 1}
  hidden_only: {_title_: Hidden only, layers: "${branches.layers}", targets: [coarse], alpha: 0}
heads:
  layers: auto
  kind: null
branches:
  layers: auto
  alpha: 0.5
  l2: 1e-4

lr: null
lam: null
lam_profile: null

# In this block, null selects the default of the budget or the protocol.
grid: {lr: null, lam: null, weight_decay: null}
search_scope: null
seeds: null
epochs: null
search_epochs: null
closing_epochs: null
patience: null
epoch_tolerance: null
schedule: null
warm_up: null
warm_up_steps: null
decay_after_warm_up: null
weight_decay: null
decay_biases_and_norms: null
clip_norm: auto  # null disables clipping
train_size: null
train_size_includes_validation: null
test_size: null
gdv_samples: null
probe_samples: null

max_trials: 24
search_seed: 1000
search_only: false
batch_size: 128
accumulation_steps: 1
label_smoothing: 0
metric: accuracy
optimizer: sgd
momentum: 0.9
class_weights: null
ema_decay: null
batch_transform: null
mixup_alpha: 0
augment: false
weights: null

dataset:
  val_fraction: 0.1
  split_seed: 0
  image_size: null
  channels: null
  hierarchy: default  # selects default_hierarchy, a separate key so that Hydra does not merge a user's into it
  mirror: null
  max_tokens: 128
  word2vec:
    dimensions: 1000
    skip_gram: true
    window: 5
    min_count: 5
    passes: 5
    fit_on: train

device: auto
precision: auto
deterministic: false
compile: false
workers: auto
threads: null
stack_trials: true
loader_workers: 0
max_minutes: null
job: 0

data_dir: ${oc.env:HCL_DATA_DIR,null}
study_name: null
output_dir: outputs
checkpoint_seconds: 5
tensorboard: false
whole_table1: false
dry_run: false

hydra:
  # Runs and reports have their own directories, so Hydra writes no files for a job.
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${expanded:${output_dir}}/reports/${now:%Y-%m-%d_%H-%M-%S_%f}
    subdir: jobs
  callbacks:
    sweep:
      _target_: hcl_bench.cli.jobs.SweepCallback
