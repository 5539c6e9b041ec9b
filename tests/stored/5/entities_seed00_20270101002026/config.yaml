name: entities
seed: 0
device: cpu
tags: []
data:
  kind: entities
  path: /tmp/example-cy1bfeya/entities.jsonl
  val_fraction: 0.2
  split: auto
model:
  kind: transformers
  pretrained: /tmp/example-cy1bfeya/experiments/runs/.bert
  sha256: 6e4a0ffa80049a4e2b3fe3e3db9e6385c12afb78c27c3c9f49c3475d12d37e7d
  width: 4
  context: 16
  positions: 16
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
  eval_examples: 2000
  save_every: 250
  keep: 1
  metric: val_f1
  sample_tokens: 0
  precision: auto
  compile: false
  deterministic: true
  tensorboard: false
  parallel: ddp
