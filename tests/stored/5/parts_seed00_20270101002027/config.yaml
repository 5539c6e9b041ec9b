name: parts
seed: 0
device: cpu
tags: []
data:
  kind: text
  path:
  - /tmp/example-cy1bfeya/text.txt
  - /tmp/example-cy1bfeya/digits.txt
  weights:
  - 1.0
  - 3.0
  names:
  - text
  - digits
  val_fraction: 0.1
  split: auto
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
  mlp: /tmp/example-cy1bfeya/parts.py:mlp
optim:
  kind: torch.optim:NAdam
  lr: 0.001
  schedule: /tmp/example-cy1bfeya/parts.py:schedule
  warmup: 0
  decay_fraction: 1.0
  min_ratio: 0.1
  clip: 1.0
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
