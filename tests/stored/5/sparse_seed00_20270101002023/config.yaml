name: sparse
seed: 0
device: cpu
tags: []
data:
  kind: text
  path: /tmp/example-cy1bfeya/text.txt
  val_fraction: 0.1
  tokenizer: char
model:
  kind: decoder
  layers: 1
  heads: 1
  width: 4
  context: 16
  dropout: 0.0
  mlp_width: 4
  kv_heads: 1
  qk_norm: true
  rope_theta: 10000.0
  zero_init: false
  tie_embeddings: false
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
  eval_examples: 256
  save_every: 250
  keep: 1
  sample_tokens: 0
  precision: auto
  compile: false
  deterministic: true
  tensorboard: false
  parallel: ddp
federated:
  volunteers: 2
  k: 2
  rounds: 3
  local_steps: 2
  shards: 2
  aggregator: mean
  trim: 0.25
  outer_lr: 0.7
  outer_momentum: 0.6
  compress: sparse
  validation_gate: true
