name: ranks
seed: 0
device: cpu
tags: []
data:
  kind: text
  path: /tmp/example-_i0lq9hp/text.txt
  val_fraction: 0.1
  tokenizer: char
model:
  kind: gpt2
  layers: 1
  heads: 1
  width: 4
  context: 16
  dropout: 0.0
  mlp_width: 4
  bias: true
  tie_embeddings: true
optim:
  kind: muon
  lr: 0.02
  schedule: cosine
  warmup: 0
  decay_fraction: 1.0
  min_ratio: 0.1
  weight_decay: 0.0
  clip: 1.0
  betas:
  - 0.9
  - 0.95
  momentum: 0.9
  newton_schulz_steps: 5
  embedding_lr: 0.01
  adamw_lr: 0.01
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
