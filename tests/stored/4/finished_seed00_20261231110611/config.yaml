name: finished
seed: 0
device: cpu
tags: []
objective: regression
data:
  kind: table
  path: /tmp/example-hvcj8jq5/table.csv
  val_fraction: 0.2
  split: auto
  label: size
model:
  kind: ensemble
  dropout: 0.1
  hidden:
  - 4
  members: 5
optim:
  kind: muon
  lr: 0.02
  schedule: cosine
  warmup: 0
  decay_fraction: 1.0
  min_ratio: 0.0
  weight_decay: 0.45
  clip: 0.0
  betas:
  - 0.9
  - 0.95
  average: 0.1
  momentum: 0.9
  newton_schulz_steps: 3
  embedding_lr: 0.01
  adamw_lr: 0.01
train:
  steps: 6
  batch: 4
  eval_every: 2
  eval_examples: 10000
  save_every: 250
  keep: 1
  default_checkpoint: current
  sample_tokens: 0
  precision: auto
  compile: false
  deterministic: true
  tensorboard: false
  parallel: ddp
