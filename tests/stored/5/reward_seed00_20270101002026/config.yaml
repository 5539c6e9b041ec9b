name: reward
seed: 0
device: cpu
tags: []
objective: reward
data:
  kind: chat
  path: /tmp/example-cy1bfeya/chats.jsonl
  val_fraction: 0.1
  split: auto
  tokenizer: pretrained
  chat_template: /tmp/example-cy1bfeya/template.jinja
model:
  kind: decoder
  pretrained: /tmp/example-cy1bfeya/experiments/runs/text_seed00_20270101002015
  revision: 000002-step4
  sha256: 5dfb2d2628db7354ed7fb095faaf53d4c7d3ad3bdc5d2e2cbbc5a5a3c0b3b866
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
  eval_replies: 1
  max_reply_tokens: 3
  reward:
  - /tmp/example-cy1bfeya/reward.py:length
  steps: 6
  batch: 4
  micro_batch: 16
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
