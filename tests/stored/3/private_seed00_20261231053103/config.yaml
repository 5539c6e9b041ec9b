name: private
seed: 0
device: cpu
tags: []
data:
  kind: table
  path: /tmp/example-le70ub6n/table.csv
  val_fraction: 0.5
  split: hash
  label: kind
model:
  kind: mlp
  dropout: 0.0
  hidden:
  - 4
optim:
  kind: adamw
  lr: 0.001
  schedule: cosine
  warmup: 0
  decay_fraction: 1.0
  min_ratio: 0.1
  weight_decay: 0.1
  clip: 1.0
  betas:
  - 0.9
  - 0.95
train:
  steps: 6
  batch: 4
  eval_every: 2
  eval_examples: 10000
  save_every: 250
  keep: 1
  sample_tokens: 0
  precision: auto
  compile: false
  deterministic: true
  tensorboard: false
  parallel: ddp
federated:
  volunteers: 3
  k: 3
  rounds: 3
  local_steps: 2
  shards: 3
  aggregator: mean
  trim: 0.25
  outer_lr: 0.7
  outer_momentum: 0.6
  compress: none
  validation_gate: false
  sites:
  - site-1
  - site-2
  - site-3
  local_data: true
  secure_aggregation: true
  privacy:
    epsilon: 8.0
    delta: 1.0e-05
    clip: 1.0
