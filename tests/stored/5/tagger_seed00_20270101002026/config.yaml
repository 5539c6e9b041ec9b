name: tagger
seed: 0
device: cpu
tags: []
objective: multilabel
data:
  kind: table
  path: /tmp/example-cy1bfeya/tags.csv
  val_fraction: 0.1
  split: auto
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
  metric: val_micro_f1
  sample_tokens: 0
  precision: auto
  compile: false
  deterministic: true
  tensorboard: false
  parallel: ddp
