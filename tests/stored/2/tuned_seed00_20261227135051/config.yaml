name: tuned
seed: 0
device: cpu
tags: []
data:
  kind: chat
  path: /tmp/example-_i0lq9hp/chats.jsonl
  val_fraction: 0.1
  tokenizer: pretrained
  chat_template: /tmp/example-_i0lq9hp/template.jinja
model:
  kind: decoder
  pretrained: /tmp/example-_i0lq9hp/experiments/runs/text_seed00_20261227135043
  revision: 000002-step4
  sha256: 33592eff454410aebfa073c8efdad1c267163406513a90545840f7fd92cb0df0
  lora:
    rank: 1
    alpha: 2.0
    dropout: 0.0
  layers: 1
  heads: 1
  width: 4
  context: 16
  dropout: 0.0
  mlp_width: 4
  kv_heads: 1
  qk_norm: true
  rope_theta: 10000.0
  positions: 16
  vocab_size: 23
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
  eval_examples: 32
  save_every: 250
  keep: 1
  sample_tokens: 0
  precision: auto
  compile: false
  deterministic: true
  tensorboard: false
  parallel: ddp
